"""The plans that the search considers, before it spends spare memory. They do not depend on the limit."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from optaxext._plan.measures import Measures
from optaxext._rewrite.batch_slices import Slices
from optaxext._rewrite.remat import Keep

_LEAST_TILE = 2**12
# Into how many tiles an activation is cut at most. Without remat, one loop of tiles may hold all layers at once.
_MOST_TILES, _MOST_TILES_AS_WRITTEN = 8, 32


@dataclasses.dataclass(frozen=True)
class Outline:
    """What decides which measures a step can take.

    Attributes:
        largest_bytes: The size of the largest result of any matrix product.
        activation_bytes: The size of what passes between two layers.
        awaits_reduction: Whether a second backward pass would let more leaves step early.
        can_offload: Whether the layers' inputs can wait in host memory, and slices would not serve better.
        has_attention: Whether any attention is fused.
        batch_size: The length of the first axis of the `batch_inputs`, or 1 if the batch may not be sliced.
        batch_inputs: The positions of the flat arguments that hold the batch.
        has_uneven_scan: Whether nested remat would hold far less if a scan's last group could be shorter.
    """

    largest_bytes: int
    activation_bytes: int
    awaits_reduction: bool = False
    can_offload: bool = False
    has_attention: bool = False
    batch_size: int = 1
    batch_inputs: tuple[int, ...] = ()
    has_uneven_scan: bool = False


def all_series(outline: Outline, fuses_attention: bool = True) -> Iterator[Sequence[Measures]]:
    """Yields lists of plans in which each should hold less than the one before. The likeliest lists come first."""
    can_slice = outline.batch_size > 1 and fuses_attention
    yield from _without_slices(Keep.ALL_INPUTS, outline, fuses_attention)
    yield from _without_slices(None, outline, fuses_attention)
    if can_slice:
        yield _with_slices(Measures(), outline)
        yield _with_slices(Measures(Keep.ALL_INPUTS), outline)
    yield from _without_slices(Keep.SOME_INPUTS, outline, fuses_attention)
    if outline.has_uneven_scan:
        yield from _without_slices(Keep.UNEVEN, outline, fuses_attention)
    if outline.can_offload:
        yield from _without_slices(Keep.ON_HOST, outline, fuses_attention)


def _without_slices(keep: Keep | None, outline: Outline, fuses_attention: bool) -> Iterator[Sequence[Measures]]:
    plan = Measures(keep, fuses_attention=fuses_attention)
    yield _with_tiles(plan, outline)
    if outline.awaits_reduction:
        yield _with_tiles(dataclasses.replace(plan, second_pass=True), outline)


def thrifty_guess(outline: Outline) -> Measures:
    """A plan whose peak is usually near the least."""
    series = _with_tiles(Measures(Keep.SOME_INPUTS, second_pass=outline.awaits_reduction), outline)
    return next((each for each in series if (each.tile_bytes or math.inf) <= outline.activation_bytes), series[-1])


def with_small_tiles(outline: Outline) -> list[Measures]:
    """The plans to compile where the estimates have proved far too low."""
    size = 2 ** int(math.log2(max(_LEAST_TILE, outline.activation_bytes / 4)))
    return [Measures(keep, size, outline.awaits_reduction) for keep in (None, Keep.ALL_INPUTS)]


def _with_tiles(measures: Measures, outline: Outline) -> list[Measures]:
    count = measures.slices.count if measures.slices else 1
    size = 2 ** int(math.log2(max(_LEAST_TILE, outline.largest_bytes / count - 1)))
    series = [measures, dataclasses.replace(measures, tile_bytes=size)]
    most = count if measures.slices else _MOST_TILES if measures.remat else _MOST_TILES_AS_WRITTEN
    while size > max(_LEAST_TILE, outline.activation_bytes / most):
        size //= 2
        series.append(dataclasses.replace(measures, tile_bytes=size))
    return series


def _with_slices(measures: Measures, outline: Outline) -> list[Measures]:
    """Slices of ever fewer examples, and then tiles within the slices of one."""
    sizes = [1]
    for size in range(2, outline.batch_size // 2 + 1):
        if outline.batch_size % size == 0 and size >= 2 * sizes[-1]:
            sizes.append(size)
    counts = [outline.batch_size // size for size in reversed(sizes)]
    *series, last = (dataclasses.replace(measures, slices=Slices(count, outline.batch_inputs)) for count in counts)
    return series + _with_tiles(last, outline)
