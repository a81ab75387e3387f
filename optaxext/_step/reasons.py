"""Why a leaf steps after the backward pass. Passes compare these values, and `str` gives the words and the remedy.

Each text follows the leaf's path.
"""

import dataclasses
import enum

from optaxext._program.calls import TILES
from optaxext._program.stacks import Access, Stack
from optaxext._rewrite.sinking import Obstacle

_MICRO_BATCHES = "If that loop is over micro-batches, pass the whole batch and a memory_limit, or use accumulate."


class Late(enum.Enum):
    """The reasons that have no details."""

    SWITCHED_OFF = 'follows the plain step, since in_backward=False. Pass in_backward="auto".'
    GLOBAL_REDUCTION = (
        "needs a global reduction of the gradients first, as a global clip or a spike or NaN guard does. Pass "
        "in_backward=True or a memory_limit to pay for a second backward pass. Or do without the reduction: "
        'clip_by_history clips each layer alone, and accumulate takes on_nonfinite="restart".'
    )
    NOT_REPEATABLE = (
        "needs a global reduction of the gradients first, and a second backward pass would repeat an io_callback. Use "
        "jax.debug.callback in its place."
    )
    KEPT = "has its gradient kept from the first backward pass, which the memory limit allows and which saves time."
    SLICES = "has its gradient added up over slices of the batch, which is the fastest way to meet the memory limit."
    UNEVEN_GROUPS = (
        "has its gradient built whole, since the memory limit needs nested remat and its number of layers has no "
        "divisor near its square root. Raise the memory_limit, or scan a few of the layers separately."
    )
    WITH_OTHERS = "is stepped together with other leaves, as under fuse, so it waits for their gradients."
    ORDERED_EFFECT = (
        "is part of a step with an ordered print or callback, whose place must hold. Pass it ordered=False."
    )
    OTHER_EFFECT = (
        "is part of a step that uses a mutable array (jax.new_ref), or has another side effect that train_step cannot "
        "move. Pass that state as an argument, and return it as an auxiliary output."
    )

    def __str__(self) -> str:
        return self.value


@dataclasses.dataclass(frozen=True)
class NotRewritten:
    """A pass raised an error, of which this is the type and the text."""

    error: str

    def __str__(self) -> str:
        return f"is part of a step that could not be reordered ({self.error})."

    def warning(self) -> str:
        return (
            f"train_step could not rewrite this step ({self.error}), so it runs the plain one, which holds all "
            "gradients at once. Please report this. Pass in_backward=False to ask for the plain step."
        )


@dataclasses.dataclass(frozen=True)
class SummedIn:
    """Most gradients come out of one op, which has this name."""

    name: str

    def __str__(self) -> str:
        start = "gets its gradient together with most other leaves, from"
        if self.name == TILES:
            return (
                f"{start} one loop over tiles. With the loss in remat_layers, inside any tile, each layer has its own."
            )
        if self.name in ("scan", "while"):
            return f"{start} a loop that sums them over its iterations. {_MICRO_BATCHES}"
        remedy = f"Put the {self.name} inside each layer, or around the whole step."
        return f"{start} one {self.name} around the model. {remedy}"


@dataclasses.dataclass(frozen=True)
class WholeStack:
    """A stack of layers cannot step in its loop. `has_whole_term` if part of its gradient is made outside that loop."""

    leaf: str
    stack: Stack
    obstacle: Obstacle | None
    has_whole_term: bool

    def __str__(self) -> str:
        start, leaf, stack, obstacle = "is scanned, but", self.leaf, self.stack, self.obstacle
        if stack.access is Access.INDEXED:
            return (
                "is a stack whose layers are taken by index, so its gradient is built whole. Pass it to lax.scan as "
                "the scanned input, or store each layer as a leaf of its own."
            )
        if stack.hidden_in in ("scan", "while"):
            return f"{start} inside another loop, over whose iterations its whole gradient is summed. {_MICRO_BATCHES}"
        if stack.hidden_in is not None:
            return (
                f"{start} its loop is inside a {stack.hidden_in}, where no update can go. Move the scan out of it, or "
                f"put the {stack.hidden_in} around the whole step."
            )
        if stack.access is Access.REARRANGED:
            return (
                f"{start} its layers are sliced, joined or reordered on their way to the loop. "
                "Store each scan's layers as one stacked leaf, and scan that as it is."
            )
        if obstacle is None and self.has_whole_term:
            return (
                f"{start} it is also used outside that loop, or scanned again, so a layer's gradient is not complete "
                "in its iteration. Make the other use a leaf of its own, or put it under stop_gradient."
            )
        if obstacle is None or obstacle.must_wait:
            selector = f"{leaf.partition('/')[0]}/**" if "/" in leaf else leaf
            return (
                f"{start} a statistic of its step, such as an RMS clip, spans all {stack.layers} layers, so it cannot "
                f'be stepped one layer at a time. Pass axes={{"{selector}": Axes(stack={stack.axis})}} to an optimizer '
                "that takes axes, or use an elementwise one."
            )
        return (
            f'{start} its whole stack is needed by "{obstacle.name}", which is not known to treat each of the '
            f"{stack.layers} layers alone. Use an elementwise optimizer, or one that takes Axes(stack={stack.axis})."
        )


Reason = Late | NotRewritten | SummedIn | WholeStack
