"""Splits a compiled step's peak into the rows of the report."""

from typing import Any, NamedTuple

import jax

from optaxext._program.costs import compiled_bytes, constant_bytes
from optaxext._step.frozen import find_frozen_arguments
from optaxext._step.pipeline import Outcome
from optaxext._step.tracing import Call
from optaxext._step.whole_step import packed_bytes, sharding_of
from optaxext._tree.memory import is_on_host

TRAINED, FROZEN, STATE, BATCH, TEMPORARIES = "Parameters", "Frozen weights", "Optimizer state", "Batch", "Temporaries"


class Breakdown(NamedTuple):
    """Sizes on one device. The rows add up to the peak, which leaves out arrays in host memory and unread ones."""

    rows: dict[str, int]
    param_bytes: int
    state_bytes: int


def break_down(call: Call, closed: Any, compiled: Any) -> Breakdown:
    """Sorts the bytes of the step whose jaxpr is `closed`."""
    use, leaves = compiled.memory_analysis(), jax.tree.leaves(call.traced)
    rows, sizes = dict.fromkeys((TRAINED, FROZEN, STATE, BATCH), 0), []
    for leaf, sharding, row in zip(leaves, _shardings(compiled, call), _row_names(call, closed), strict=True):
        sizes.append(_bytes_on_one_device(leaf, sharding or sharding_of(leaf)))
        is_offloaded = use.host_argument_size_in_bytes > 0 and is_on_host(leaf)  # on a CPU, the host is the device
        if sharding is not None and not is_offloaded:
            rows[row] += sizes[-1]
    rows[FROZEN] += constant_bytes(closed)
    rows[TEMPORARIES] = use.temp_size_in_bytes
    rows["Results and code"] = compiled_bytes(compiled, closed) - sum(rows.values())
    if not rows[FROZEN]:
        del rows[FROZEN]
    param_sizes, state_sizes, *_ = jax.tree.unflatten(jax.tree.structure(call.traced), sizes)
    return Breakdown(rows, sum(jax.tree.leaves(param_sizes)), sum(jax.tree.leaves(state_sizes)))


def _row_names(call: Call, closed: Any) -> list[str]:
    """Returns the row of each flat argument."""
    params, state, *others = call.traced
    names = [FROZEN] * len(jax.tree.leaves(params))
    names += [STATE] * len(jax.tree.leaves(state))
    names += [BATCH] * len(jax.tree.leaves(others))
    outcome, positions = Outcome.of(closed), call.leaf_positions
    for path in (*outcome.in_backward, *outcome.after_backward):
        names[positions[path]] = TRAINED
    for at in find_frozen_arguments(call):
        names[at] = FROZEN
    return names


def _shardings(compiled: Any, call: Call) -> list[Any]:
    """Returns the sharding of each flat argument, or None for one that the step never reads."""
    try:
        arguments: Any = jax.tree.structure(compiled.args_info)
        return list(arguments.flatten_up_to(compiled.input_shardings))
    except ValueError:  # JAX counts a mutable array that the loss closes over as one more argument, and then fails
        whole = jax.sharding.make_single_device_sharding(call.device)
        return [sharding_of(leaf) or whole for leaf in jax.tree.leaves(call.traced)]


def _bytes_on_one_device(leaf: Any, sharding: jax.sharding.Sharding | None) -> int:
    kind = jax.typeof(leaf)
    return packed_bytes(sharding.shard_shape(kind.shape) if sharding else kind.shape, kind.dtype)
