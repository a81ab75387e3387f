"""Finds which of a step's arguments hold a batch that can be sliced. Nothing but the model's use of them tells."""

import itertools
from collections.abc import Iterator

import jax

from optaxext._program.costs import product_flops
from optaxext._program.graph import Graph
from optaxext._rewrite.batch_slices import Slices, sliced_flops
from optaxext._step.tracing import Call

# Where the examples meet in the loss, a first loop holds only the forward pass, which has over this share of the work.
_FORWARD_SHARE = 1 / 8


def find_batch(call: Call, model: Graph) -> tuple[int, tuple[int, ...]]:
    """Returns the batch's length and its positions among the flat arguments, or 1 and none.

    `model` is the call's plain forward and backward pass, without calls.
    """
    leaves = jax.tree.leaves(call.traced)
    is_on_mesh = any(jax.typeof(leaf).sharding.mesh.size > 1 for leaf in leaves)
    if call.options.in_backward is True or is_on_mesh or model.effects:
        return 1, ()
    best, most_flops = Slices(1, ()), _FORWARD_SHARE * sum(map(product_flops, model.ops))
    for guess in _guesses(call, model):
        if (flops := sliced_flops(model, guess)) > most_flops:
            best, most_flops = guess, flops
    return best.count, best.inputs


def _guesses(call: Call, model: Graph) -> Iterator[Slices]:
    """Yields all arrays of one length, and then those without the largest argument's, which may be a frozen model."""
    lengths: dict[int, dict[int, list[int]]] = {}  # for each length and argument, the positions of such arrays
    position = len(jax.tree.leaves(call.traced[:2]))
    keywords = [value for _, value in sorted(call.traced[3].items())]
    for number, argument in enumerate([*call.traced[2], *keywords]):
        for _ in jax.tree.leaves(argument):
            shape = model.inputs[position].shape
            if shape and shape[0] > 1:
                lengths.setdefault(shape[0], {}).setdefault(number, []).append(position)
            position += 1
    for length, arguments in lengths.items():
        by_size = sorted(arguments.values(), key=lambda own: sum(model.inputs[at].size for at in own))
        yield Slices(length, tuple(sorted(itertools.chain(*by_size))))
        if len(by_size) > 1:
            yield Slices(length, tuple(sorted(itertools.chain(*by_size[:-1]))))
