"""The role of each axis of one leaf."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Layout:
    """`Axes`, resolved against a shape. Axes are sorted and not negative.

    ```python
    from optaxext import extend

    layout = extend.Layout(3, rows=(1,), cols=(2,), stack=(0,))  # as a rule finds it in step.leaf.layout
    assert layout.within_layer == (1, 2) and layout.row_axes == (0, 1)
    ```

    Attributes:
        ndim: The number of the leaf's axes.
        rows: Those that count as rows. A vector has none, nor has a matrix under `Axes.min_size`.
        cols: Those that count as columns.
        stack: Those that hold separate layers.
        is_chosen: Whether `Axes(factored=False)` is why it has no rows, and not its size.
    """

    ndim: int
    rows: tuple[int, ...] = ()
    cols: tuple[int, ...] = ()
    stack: tuple[int, ...] = ()
    is_chosen: bool = dataclasses.field(default=False, compare=False)

    @property
    def factored(self) -> bool:
        """Whether it has rows and columns."""
        return bool(self.rows)

    @property
    def axes(self) -> tuple[int, ...]:
        """All of the leaf's axes."""
        return tuple(range(self.ndim))

    @property
    def within_layer(self) -> tuple[int, ...]:
        """The axes that share one clip and one parameter scale."""
        return self._without(self.stack)

    @property
    def row_axes(self) -> tuple[int, ...]:
        """The axes that the row factor keeps."""
        return self._without(self.cols)

    @property
    def col_axes(self) -> tuple[int, ...]:
        """The axes that the column factor keeps."""
        return self._without(self.rows)

    @property
    def matrix_axes(self) -> tuple[int, ...]:
        """The axes that count matrices."""
        return self._without(self.rows + self.cols)

    def _without(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis for axis in self.axes if axis not in axes)
