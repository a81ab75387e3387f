"""Fusion: one run of the inner optimizer for each bucket of small leaves that it treats alike.

`inner` is traced on the real tree, so it sees true paths, shapes and masks. Only the traced program is batched.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxext._protocol.inputs import Inputs
from optaxext._protocol.notes import note
from optaxext._protocol.pacing import unpaced
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import as_transformation, dense_gradients, record_rounded, update_inner
from optaxext._tree.boxes import is_box, rebox, unbox
from optaxext._tree.checks import static_count
from optaxext._tree.dtypes import cast_like
from optaxext._tree.paths import Leaves
from optaxext._tree.sizes import as_bytes
from optaxext._wrappers.fuse.leaf_programs import (
    LeafProgram,
    MixesLeavesError,
    Program,
    leaf_programs,
    run,
    split_by_leaf,
    split_off_tails,
)
from optaxext._wrappers.fuse.stacks import Row, abstract, explicit_spec, stack, take, take_all
from optaxext._wrappers.fuse.state import FuseState, by_path, fold, read_leaves, write_leaves

# The gradients, the parameters (or None) and the inner state, each by path.
Arguments = tuple[dict[str, Any], dict[str, Any] | None, dict[str, Any]]
FlatStep = Callable[..., tuple[dict[str, Any], dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class _Limits:
    leaves: int
    bucket_bytes: int
    leaf_bytes: int


def fuse(
    inner: optax.GradientTransformation,
    *,
    window_size: int = 32,
    memory_threshold: int | str = 100 * 2**20,
    max_leaf_bytes: int | str = 2**17,
) -> optax.GradientTransformationExtraArgs:
    """Stacks small leaves that `inner` treats alike, so that it compiles and runs once a bucket. No result changes.

    `inner` must treat each leaf on its own. Put whatever couples leaves, such as a global-norm clip, `accumulate` or
    `skip_spikes`, outside. It stacks nothing around `stochastic_rounding` or `optax.add_noise`, so chain those after
    it. Around a `partition` with traced `active` flags it unstacks at each step, so put a `fuse` inside each group.
    Unlike the other wrappers, it does not widen half-precision leaves, since that would change results.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(optax.clip_by_global_norm(1.0), ox.fuse(optax.adamw(1e-3)))
    ```

    Args:
        inner: Any transformation that does not mix leaves.
        window_size: The most leaves in a bucket.
        memory_threshold: The most bytes of parameters in a bucket, as a number or a text such as "100MiB".
        max_leaf_bytes: Larger leaves are left as they are. It is a number or a text too.

    Returns:
        A transformation whose updates are those of `inner`.
    """
    wrapped = as_transformation("inner", inner)
    limits = _Limits(
        static_count("window_size", window_size, 1),
        as_bytes("memory_threshold", memory_threshold),
        as_bytes("max_leaf_bytes", max_leaf_bytes, least=0),
    )

    def init(leaves: Leaves) -> FuseState:
        state = wrapped.init(leaves.only(leaves.arrays))
        if leaves.is_placeholder:
            return FuseState({}, {}, state)
        return fold(state, _plan_stacks(wrapped, leaves, state, limits))

    def update(inputs: Inputs, state: FuseState, /, **extra: Any) -> tuple[dict[str, Any], FuseState]:
        treedef, nodes = read_leaves(state)
        stored = {path: unbox(node) for path, node in nodes.items() if node is not None}
        tree = inputs.param_leaves or inputs.grad_leaves
        grads, factors = inputs.unscaled(dense_gradients(inputs))

        def as_a_wrapper(grads: Any, old: Any, params: Any) -> tuple[dict[str, Any], Any]:
            own = inputs._replace(grads=grads, params=params)
            return update_inner(wrapped, own, grads, old, extra, factors)

        # `inner` gets what it would without `fuse`: float32 views only where a wrapper further out has made them.
        is_wrapped = inputs.context.half_dtypes or factors or inputs.context.clip or inputs.context.window
        call = as_a_wrapper if is_wrapped else _recording(_plain_call(wrapped, tree, extra), inputs)
        step = _flat_step(call, _state_builder(wrapped, inputs.stored, treedef, nodes))
        steps, new = _run_fused(step, (dict(grads), inputs.params, stored), inputs, limits)
        return take_all(steps), cast_like(state, write_leaves(state, new))

    return transformation(init, update)


def _plain_call(inner: Any, tree: Leaves, extra: Any) -> FlatStep:
    def call(grads: Any, old: Any, params: Any) -> tuple[dict[str, Any], Any]:
        updates, new = inner.update(tree.only(grads), old, None if params is None else tree.only(params), **extra)
        return Leaves.of(updates).arrays, cast_like(old, new)

    return call


def _recording(call: FlatStep, inputs: Inputs) -> FlatStep:
    def recorded(grads: Any, old: Any, params: Any) -> tuple[dict[str, Any], Any]:
        updates, new = call(grads, old, params)
        record_rounded(inputs, updates)
        return updates, new

    return recorded


def _flat_step(call: FlatStep, build_state: Callable[[Mapping[str, Any]], Any]) -> FlatStep:
    def step(grads: Any, params: Any, stored: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        updates, new = call(grads, build_state(stored), params)
        return updates, by_path(new)

    return step


def _state_builder(inner: Any, layout: Leaves, treedef: Any, nodes: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns a function that rebuilds the inner state from its arrays, with the Flax boxes that stacking has lost."""
    if any(map(is_box, layout.nodes.values())):
        boxed = Leaves.of(jax.eval_shape(inner.init, layout.only(layout.arrays)))
        return lambda stored: treedef.unflatten(rebox(boxed.nodes.get(path), stored.get(path)) for path in nodes)
    return lambda stored: jax.tree.unflatten(treedef, [stored.get(path) for path in nodes])


def _flatten(arguments: Arguments) -> tuple[list[Any], Any]:
    return jax.tree.flatten(arguments, is_leaf=lambda node: isinstance(node, Row))


def _trace(step: FlatStep, arguments: Arguments) -> tuple[Program, Any]:
    """The program of `step` on abstract arguments, and the structure of its results."""
    grads, params, stored = arguments
    with unpaced():
        closed, results = jax.make_jaxpr(step, return_shape=True)(*arguments)
    owners = dict(enumerate(sorted(grads) + sorted(params or ())))
    # An update belongs to its gradient's leaf, just as a new state belongs to the old one's.
    carried = dict(enumerate([*range(len(grads)), *range(len(owners), len(owners) + len(stored))]))
    program = split_by_leaf(closed, owners, carried)
    split_off_tails(program, params=range(len(grads), len(owners)), states=set(program.results[len(grads) :]))
    return program, jax.tree.structure(results)


def _buckets(programs: Mapping[str, LeafProgram], leaves: Mapping[str, Any], limits: _Limits) -> list[list[str]]:
    alike: dict[Hashable, list[str]] = collections.defaultdict(list)
    for path in sorted(programs):
        leaf = leaves[path]
        size = leaf.size * jnp.dtype(leaf.dtype).itemsize
        if 0 < size <= limits.leaf_bytes:
            alike[size, explicit_spec(leaf), programs[path].signature].append(path)
    buckets = []
    for (size, *_), paths in alike.items():  # type: ignore[misc]
        most = max(1, min(limits.leaves, limits.bucket_bytes // size))
        buckets += [paths[start : start + most] for start in range(0, len(paths), most)]
    return [bucket for bucket in buckets if len(bucket) > 1]


def _plan_stacks(inner: Any, params: Leaves, state: Any, limits: _Limits) -> dict[str, list[str]]:
    """The paths in `state` that each stack is to hold. The first names the stack, whatever order JAX traces in."""

    def unsharded(leaves: Mapping[str, Any]) -> dict[str, Any]:
        return {path: jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype) for path, x in leaves.items()}

    arrays, stored = unsharded(params.arrays), unsharded(by_path(state))
    try:
        program, _ = _trace(_flat_step(_plain_call(inner, params, {}), Leaves.of(state).only), (arrays, arrays, stored))
    except MixesLeavesError as error:
        raise ValueError(
            f'fuse needs an inner that treats each leaf on its own, but this one mixes "{error.args[0]}" with '
            f'"{error.args[1]}". Move what couples them outside: optax.chain(optax.clip_by_global_norm(...), '
            "fuse(...)), accumulate(fuse(...), ...), or a fuse inside each Group. A cond over the whole tree counts "
            "as mixing, and so does a second fuse: remove one of the two."
        ) from None
    except (TypeError, NameError):
        # It needs extra arguments or a mesh axis that only `update` has. Its state is then stacked at each step.
        return {}
    programs = leaf_programs(program)
    state_paths = dict(enumerate(sorted(stored), start=2 * len(arrays)))
    stacks = {}
    for bucket in _buckets(programs, params.arrays, limits):
        name = f"{min(bucket)}+{len(bucket) - 1}"
        note("bucket", dict.fromkeys(bucket, name))
        for values in zip(*(programs[path].inputs for path in bucket), strict=True):
            paths = [state_paths.get(value, "") for value in values]
            # Counters stay where `metrics` and `end_epoch` look for them.
            is_named = all(f"/{path}".endswith(f"/{leaf}") for leaf, path in zip(bucket, paths, strict=True))
            if is_named and stored[paths[0]].ndim:
                stacks[paths[0]] = paths
    return stacks


def _run_fused(step: FlatStep, arguments: Arguments, inputs: Inputs, limits: _Limits) -> Any:
    """Computes `step(*arguments)`, a bucket at a time. A leaf of the arguments or of the result may be a `Row`."""
    leaves, treedef = _flatten(arguments)
    try:
        program, results = _trace(step, treedef.unflatten(map(abstract, leaves)))
    except MixesLeavesError:
        # Extra arguments may hide the leaves, as a traced `active` does in a `cond`. Unstacked is slower, but exact.
        return step(*treedef.unflatten(map(take, leaves)))

    values = dict(enumerate(leaves)) | program.constants
    shared = {value: take(leaf) for value, leaf in values.items() if value not in program.owners}
    shared = dict(run(program.operations[None], shared))
    programs = leaf_programs(program)
    buckets = _buckets(programs, inputs.stored.arrays, limits)
    fused = set(itertools.chain(*buckets))
    alone = [[path] for path in programs if path not in fused]
    for bucket in buckets + alone:
        values |= _run_bucket(program, {path: programs[path] for path in bucket}, values, shared)
    known = _run_tail(program, shared | values)
    return results.unflatten(known[value] for value in program.results)


def _run_tail(program: Program, values: dict[int, Any]) -> dict[int, Any]:
    """Adds what the program's tail computes to `values`, whose rows stay in their stacks."""
    read: dict[int, Any] = {}
    for operation in program.tail:
        read |= {value: values[value] for value in operation.inputs if value in values}
    return dict(run(program.tail, take_all(read))) | values


def _run_bucket(
    program: Program, members: Mapping[str, LeafProgram], values: Mapping[int, Any], shared: Mapping[int, Any]
) -> dict[int, Any]:
    """Runs the first member's program on the stacked inputs of all, and returns each member's outputs."""
    path, first = next(iter(members.items()))

    def one_leaf(*arrays: jax.Array) -> list[jax.Array]:
        known = collections.ChainMap(dict(zip(first.inputs, arrays, strict=True)), shared)  # type: ignore[arg-type]
        computed = run(program.operations[path], known)
        return [computed[value] for value in first.outputs]

    if len(members) == 1:
        arrays = [take(values[value]) for value in first.inputs]
        return dict(zip(first.outputs, one_leaf(*arrays), strict=True))
    stacked_inputs = []
    for place in range(len(first.inputs)):
        stacked_inputs.append(stack([values[member.inputs[place]] for member in members.values()]))
    stacked_outputs = jax.vmap(one_leaf)(*stacked_inputs)
    outputs = {}
    for row, member in enumerate(members.values()):
        for value, whole in zip(member.outputs, stacked_outputs, strict=True):
            outputs[value] = Row(whole, row)
    return outputs
