"""Why a leaf steps after the backward pass, and the remedy. Each text follows the leaf's path."""

from optaxext._step.opening import Stack
from optaxext._step.sinking import Obstacle

SWITCHED_OFF = 'follows the plain step, since in_backward=False. Pass in_backward="auto".'
WHOLE_GRADIENT = (
    "needs a figure of the whole gradient first, as a global clip or a spike or NaN guard does. Pass in_backward=True "
    "to pay for a second backward pass. Or do without the figure: clip_by_history clips each layer alone, and "
    'accumulate takes on_nonfinite="restart".'
)
WITH_OTHERS = "is stepped together with other leaves, as under fuse, so it waits for their gradients."
SIDE_EFFECTS = (
    "is part of a step with side effects, such as an ordered print or a mutable array, whose order must hold."
)


def not_rewritten(error: Exception) -> str:
    return f"is part of a step that could not be reordered ({type(error).__name__}: {error})."


def for_stack(leaf: str, stack: Stack, obstacle: Obstacle | None) -> str:
    start = "is scanned, but"
    if stack.hidden_in is not None:
        return f"{start} its loop is inside a {stack.hidden_in}, where no step can go. Move the scan out of it."
    if stack.axis is None:
        return (
            f"{start} its layers are sliced, joined or reordered on their way to the loop. "
            "Store each scan's layers as one stacked leaf, and scan that as it is."
        )
    if obstacle is None or obstacle.is_early:
        selector = f"{leaf.partition('/')[0]}/**" if "/" in leaf else leaf
        return (
            f"{start} a statistic of its step, such as an RMS clip, spans all {stack.layers} layers, so it cannot be "
            f'stepped one layer at a time. Pass axes={{"{selector}": Axes(stack={stack.axis})}} to an optimizer that '
            "takes axes, or use an elementwise one."
        )
    return (
        f'{start} its whole stack is needed by "{obstacle.name}", which is not known to treat each of the '
        f"{stack.layers} layers alone. Use an elementwise optimizer, or one that takes Axes(stack={stack.axis})."
    )
