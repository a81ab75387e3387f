"""A plan, as data that the passes carry out."""

import dataclasses

from optaxext._rewrite.batch_slices import Slices
from optaxext._rewrite.remat import Keep


@dataclasses.dataclass(frozen=True)
class Measures:
    """What a step does to save memory, besides stepping early. The default is nothing.

    Attributes:
        remat: Which of the layers' inputs are kept, and where. With None the model runs as written, with any remat
            of its own.
        tile_bytes: Arrays above this size are computed a block at a time.
        second_pass: Whether a global reduction of the gradients gets a backward pass of its own.
        slices: The slices of the batch on which the model runs in turn.
        fuses_attention: False leaves attention as written, so that tiles can split what a kernel keeps whole.
        kept_values: The names of the values that remat keeps instead of computing them again.
        partly_kept: Further values, each with the number of its scan's last layers for which it is kept.
        kept_gradient_bytes: How much of the first pass's gradients is kept, so that the second pass ends early.
    """

    remat: Keep | None = None
    tile_bytes: int | None = None
    second_pass: bool = False
    slices: Slices | None = None
    fuses_attention: bool = True
    kept_values: tuple[str, ...] = ()
    partly_kept: tuple[tuple[str, int], ...] = ()
    kept_gradient_bytes: int = 0

    @property
    def base(self) -> "Measures":
        """These measures before any spare memory was spent on keeping things."""
        return dataclasses.replace(self, kept_values=(), partly_kept=(), kept_gradient_bytes=0)
