"""Which axes of a leaf are rows, columns and stacked layers.

Optax guesses from sizes alone, so layers stacked for `scan` share one clip and one scale, and an attention kernel
split into heads is not factored. Naming the roles gives each leaf what it would get as a plain matrix.
"""

import dataclasses
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from optaxext._tree.checks import check_count, check_flag, is_traced
from optaxext._tree.dtypes import is_trainable
from optaxext._tree.layout import Layout
from optaxext._tree.paths import quote_paths
from optaxext._tree.selectors import Paths, Selector, check_selector, is_nnx_filter, matches, require_match

AxisSpec = int | tuple[int, ...]

ROLES = ("matrix", "embedding", "head", "vector", "unused", "unknown")


class _DefaultSize(int):
    """A `min_size` that the user did not give, and that an optimizer may therefore replace."""


@dataclasses.dataclass(frozen=True)
class Axes:
    """The roles of a leaf's axes. `infer_axes` reads them from the model.

    By default the two largest axes are factored when both reach `min_size`. Vectors are never factored. Axes with no
    role keep separate factors, but share one clip and one parameter scale.

    ```python
    import optaxext as ox

    tx = ox.adafactor(1e-2, axes={"**/query/kernel": ox.Axes(rows=0, cols=(1, 2)), "blocks/**": ox.Axes(stack=0)})
    ```

    Args:
        rows: The axis or axes that count as rows, whatever their size. Negative axes count from the end.
        cols: The same for columns. Give both or neither.
        stack: Axes that hold separate layers or experts. Each slice is treated as a leaf of its own.
        min_size: The size that both axes must reach to be factored. Unless it is given, `came` takes 0.
        factored: False keeps a full second moment.
        parts: The sizes into which the columns split, each stepped as a leaf of its own: (q, k, v) of a fused kernel.
            They add up to the number of columns, or to the length of the first axis in `cols`. Without `cols`, and
            in a vector, the columns are the last axis that is not in `stack`. The state is keyed "qkv/0", "qkv/1" and
            so on, so one that was stored without `parts` does not fit. On a CPU, XLA copies the parts of a few leaves
            at a time, or of all at once under `sinkgd`, under a link with no state, or inside `fuse`.
    """

    rows: AxisSpec | None = None
    cols: AxisSpec | None = None
    stack: AxisSpec = ()
    _: dataclasses.KW_ONLY
    min_size: int = _DefaultSize(128)
    factored: bool = True
    parts: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        roles = {name: _as_tuple(name, getattr(self, name)) for name in ("rows", "cols", "stack")}
        if bool(roles["rows"]) != bool(roles["cols"]) or () in (self.rows, self.cols):
            raise ValueError(f"Axes needs both rows and cols, or neither; got rows={self.rows}, cols={self.cols}.")
        named = [axis for axes in roles.values() for axis in axes]
        if len(set(named)) < len(named):
            raise ValueError(f"rows, cols and stack must not repeat an axis, got {self}. Give each axis one role.")
        check_count("min_size", self.min_size)
        check_flag("factored", self.factored)
        for name, axes in roles.items():
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, axes)
        if self.parts is not None:
            object.__setattr__(self, "parts", _as_sizes(self.parts))

    def __repr__(self) -> str:
        shown = (field.name for field in dataclasses.fields(self) if field.name != "parts" or self.parts)
        return f"Axes({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


class Parts(NamedTuple):
    """`Axes.parts`, resolved against a shape: the lengths of the parts along one axis."""

    axis: int
    sizes: tuple[int, ...]


class InferredAxes(dict[str, Axes]):
    """What `infer_axes` returns: the `Axes` of each path. It prints as a table that can be pasted as a dict.

    Attributes:
        roles: For each path, "matrix", "embedding", "head", "vector", "unused" or "unknown".
    """

    def __init__(self, rules: Mapping[str, Axes], shapes: Mapping[str, tuple[int, ...]] | None = None) -> None:
        super().__init__(rules)
        self.roles: dict[str, str] = {path: rule.__dict__["_role"] for path, rule in rules.items()}
        self._shapes = shapes or {}

    def select(self, *roles: str) -> Selector:
        """Picks leaves by role, for a group or a mask.

        Args:
            *roles: One or more of the values that `roles` can have.

        Returns:
            A selector of the leaves that have one of them.
        """
        if not roles or not all(role in ROLES for role in roles):
            raise ValueError(f"select takes one or more of the roles {quote_paths(ROLES)}, got {roles!r}. Pass some.")
        return Paths(f"select({quote_paths(roles)})", [path for path, role in self.roles.items() if role in roles])

    def __setitem__(self, selector: Any, rule: Axes) -> None:
        """A glob or a `select` sets each leaf that it matches. As a last rule it would have no effect."""
        known = self.__dict__.get("roles", ())  # none while it is unpickled
        is_pattern = isinstance(selector, str | Paths) and selector not in known
        matched = [path for path in known if matches(selector, path, None)] if is_pattern else []
        for path in matched or [selector]:
            super().__setitem__(path, rule)

    def update(self, *rules: Any, **named: Axes) -> None:
        """As `dict.update`, where a glob sets each leaf that it matches."""
        for selector, rule in dict(*rules, **named).items():
            self[selector] = rule

    def copy(self) -> "InferredAxes":
        """Copies the rules, and the roles as they are now."""
        own = InferredAxes({}, self._shapes)
        own.update(self)
        own.roles.update(self.roles)
        return own

    __copy__ = copy

    def __or__(self, rules: Any) -> "InferredAxes":  # type: ignore[override]
        return self.copy().__ior__(rules)

    def __ior__(self, rules: Any) -> "InferredAxes":  # type: ignore[override]
        self.update(rules)
        return self

    def __repr__(self) -> str:
        keys = [f"{_quoted(path)}:" for path in self]
        rules = [f"{as_code(rule)}," for rule in self.values()]
        key_width, rule_width = max(map(len, keys), default=0), max(map(len, rules), default=0)
        lines = []
        for path, key, rule in zip(self, keys, rules, strict=True):
            remark = f"{self.roles.get(path, ''):<9}  {self._shapes.get(path, '')}"
            lines.append(f"    {key:<{key_width}} {rule:<{rule_width}}  # {remark}".rstrip())
        return "\n".join(["{", *lines, "}"])

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self))


AxesRules = Axes | Mapping[Any, Axes]


def with_role(rule: Axes, role: str) -> Axes:
    """Returns an equal `Axes` that knows its leaf's role, and so keeps it in any mapping that it is copied to."""
    copy = dataclasses.replace(rule)
    object.__setattr__(copy, "_role", role)
    return copy


def role_of(axes: AxesRules, path: str, leaf: Any) -> str | None:
    """Returns the role that `infer_axes` found, if the leaf's rule comes from there."""
    if isinstance(axes, InferredAxes) and path in axes.roles:
        return axes.roles[path]
    return getattr(rule_for(axes, path, leaf), "_role", None)


def given_fields(rule: Axes) -> dict[str, Any]:
    """Returns the fields of `rule` that differ from their defaults."""
    fields = {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)}
    return {name: value for name, value in fields.items() if _is_given(name, value)}


def _is_given(name: str, value: Any) -> bool:
    if name == "min_size":
        return not isinstance(value, _DefaultSize)
    return is_traced(value) or value != getattr(DEFAULT_AXES, name)


def as_code(rule: Axes) -> str:
    return f"Axes({', '.join(f'{name}={value!r}' for name, value in given_fields(rule).items())})"


def _quoted(path: Any) -> str:
    return json.dumps(path, ensure_ascii=False) if isinstance(path, str) and path.isprintable() else ascii(path)


def check_axes(axes: AxesRules, name: str = "axes") -> None:
    """Requires one `Axes`, or a mapping from selector to `Axes`."""
    if isinstance(axes, Axes):
        return
    if not (isinstance(axes, Mapping) and all(isinstance(rule, Axes) for rule in axes.values())):
        raise ValueError(
            f"{name} must be an Axes or a mapping from selector to Axes, got {axes!r}. "
            'Pass, say, Axes(stack=0) or {"blocks/**": Axes(stack=0)}.'
        )
    for selector in axes:
        check_selector(f"Each key of {name}", selector)
    roles = axes.roles if isinstance(axes, InferredAxes) else {}
    for path, role in roles.items():
        if role not in ROLES or path not in axes:
            raise ValueError(
                f"{name}.roles has {role!r} for {path!r}. Give a leaf's whole path one of {quote_paths(ROLES)}."
            )


def require_rules_match(axes: AxesRules, leaves: Mapping[str, Any]) -> None:
    """Raises if a rule selects nothing, or does not fit a leaf that it selects."""
    inferred = axes.roles if isinstance(axes, InferredAxes) else {}  # these serve any part of the model
    for selector in _rules(axes):
        if selector not in inferred:
            require_match("A rule in axes", selector, leaves)
    arrays = [path for path, leaf in leaves.items() if is_trainable(leaf) and leaf.shape]
    if inferred and (unknown := [path for path in arrays if rule_for(axes, path, leaves[path]) is DEFAULT_AXES]):
        raise ValueError(
            f"axes was inferred from other parameters: it lacks {quote_paths(unknown)}, and has paths such as "
            f'"{next(iter(inferred))}". Pass infer_axes the same tree as the optimizer.'
        )
    for path, leaf in leaves.items():
        if is_trainable(leaf):
            layout_of(axes, path, leaf)
            parts_of(axes, path, leaf)


def parts_of(axes: AxesRules, path: str, leaf: Any) -> Parts | None:
    """Finds how one leaf splits into parts, or returns None if it is stepped whole."""
    rule = rule_for(axes, path, leaf)
    if rule.parts is None or 0 in leaf.shape:
        return None
    stack = _resolve(rule, "stack", path, leaf.shape)
    free = [axis for axis in range(len(leaf.shape)) if axis not in stack]
    cols = free[-1:] if rule.cols is None or len(free) < 2 else _resolve(rule, "cols", path, leaf.shape)
    count = math.prod(leaf.shape[axis] for axis in cols)
    if cols:
        axis = next((axis for axis in cols if leaf.shape[axis] > 1), cols[0])
        # The sizes count either all the columns, or the slices of that axis, such as heads.
        for unit in (count // leaf.shape[axis], 1):
            if sum(rule.parts) == unit * leaf.shape[axis] and not any(size % unit for size in rule.parts):
                return Parts(axis, tuple(size // unit for size in rule.parts)) if len(rule.parts) > 1 else None
    raise ValueError(
        f'Axes has parts={rule.parts}, which do not split the {count} columns of "{path}" {leaf.shape} along their '
        "first axis. Pass sizes that add up, and axes={selector: Axes(...)} to apply them only to the fused leaves."
    )


def layout_of(
    axes: AxesRules,
    path: str,
    leaf: Any,
    *,
    was_factored: bool | None = None,
    as_matrix: bool = False,
    factors_small: bool = False,
) -> Layout:
    """Resolves the layout of one leaf. `was_factored`, read from the state, stands in for a traced `min_size`.

    With `as_matrix`, any leaf with two free axes has rows and columns, and they keep the roles that they were given.
    With `factors_small`, only a `min_size` that the user gave holds, unless the state says otherwise.
    """
    rule = rule_for(axes, path, leaf)
    if as_matrix:
        rule = dataclasses.replace(rule, min_size=0, factored=True)
    if factors_small and isinstance(rule.min_size, _DefaultSize) and was_factored is not False:
        rule = dataclasses.replace(rule, min_size=0)
    stack = _resolve(rule, "stack", path, leaf.shape)
    free = [axis for axis in range(len(leaf.shape)) if axis not in stack]
    if not rule.factored or len(free) < 2 or 0 in leaf.shape:
        return Layout(len(leaf.shape), stack=stack, is_chosen=True)
    if rule.rows is not None:
        rows, cols = (_resolve(rule, role, path, leaf.shape) for role in ("rows", "cols"))
        if len({*rows, *cols, *stack}) < len(rows + cols + stack):
            raise ValueError(f'{rule} gives one axis of "{path}" {leaf.shape} two roles. Add a rule for that leaf.')
        # The formula is symmetric. One order keeps a square leaf's stored factors from being read crosswise.
        rows, cols = (rows, cols) if as_matrix else sorted((rows, cols))
        return Layout(len(leaf.shape), rows, cols, stack)
    second, largest = sorted(free, key=lambda axis: leaf.shape[axis])[-2:]
    if not _is_large_enough(leaf.shape[second], rule.min_size, was_factored):
        return Layout(len(leaf.shape), stack=stack)
    return Layout(len(leaf.shape), (min(second, largest),), (max(second, largest),), stack)


def _is_large_enough(size: int, min_size: int, was_factored: bool | None) -> bool:
    if not is_traced(min_size):
        return bool(size >= min_size)
    if was_factored is None:
        raise ValueError(
            "min_size (min_dim_size_to_factor in a preset) fixes the shape of the state, so init needs its value. "
            "Call init outside jit, or name that argument in the static_args of optax.inject_hyperparams."
        )
    return was_factored


def _rules(axes: AxesRules) -> Mapping[Selector, Axes]:
    return {} if isinstance(axes, Axes) else axes


def rule_for(axes: AxesRules, path: str, leaf: Any) -> Axes:
    """Finds the first rule that selects this leaf, or the default."""
    if isinstance(axes, Axes):
        return axes
    if isinstance(axes, InferredAxes) and path in axes:
        return axes[path]
    return next((rule for selector, rule in axes.items() if matches(selector, path, leaf)), DEFAULT_AXES)


def _resolve(rule: Axes, role: str, path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    axes = _as_tuple(role, getattr(rule, role))
    resolved = {axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)}
    if len(resolved) < len(axes):
        raise ValueError(
            f'Axes has {role}={getattr(rule, role)}, which does not fit "{path}" of shape {shape}. '
            "Pass axes={selector: Axes(...)} to apply the rule only to the leaves that it suits."
        )
    return tuple(sorted(resolved))


def _as_tuple(role: str, value: Any) -> tuple[int, ...]:
    axes = () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(axis, numbers.Integral) and not isinstance(axis, bool) for axis in axes):
        raise ValueError(f"{role} must be an axis or a tuple of axes, got {value!r}. Pass integers, such as (1, 2).")
    return tuple(map(int, axes))


def _as_sizes(parts: Any) -> tuple[int, ...]:
    sizes = parts if isinstance(parts, list | tuple) else ()
    if not sizes or not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) > 0 for n in sizes):
        raise ValueError(f"parts must be a tuple of positive sizes, got {parts!r}. Pass (512, 128, 128), say, or None.")
    return tuple(map(int, sizes))


# The default of every `axes`. An equal `Axes()` that the user passes is another object, and so counts as their word.
DEFAULT_AXES = Axes()


def matrices(axes: AxesRules = DEFAULT_AXES) -> Selector:
    """A selector of the leaves that have two or more axes besides their stack: the usual mask for weight decay.

    Pass it the optimizer's `axes`, and a scanned norm's scale of shape (layers, width) counts as the vector that it is.

    ```python
    import optaxext as ox

    axes = {"layers/**": ox.Axes(stack=0)}
    tx = ox.adafactor(1e-2, axes=axes, weight_decay=0.1, weight_decay_mask=ox.matrices(axes))
    ```

    Args:
        axes: One `Axes`, or an ordered mapping from selector to `Axes`. Only `stack` matters.

    Returns:
        A selector, for `weight_decay_mask` or wherever else one is taken.
    """
    check_axes(axes)
    if any(map(is_nnx_filter, _rules(axes))):
        raise ValueError("matrices cannot read an NNX filter among the keys of axes. Select the stacks by path.")

    def matrices(path: str, leaf: Any) -> bool:
        stack = _resolve(rule_for(axes, path, leaf), "stack", path, leaf.shape)
        return len(leaf.shape) - len(stack) >= 2 and role_of(axes, path, leaf) != "vector"

    return matrices
