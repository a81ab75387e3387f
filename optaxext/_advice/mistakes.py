"""Set-ups that would train wrongly, which are refused, and those that are only wasteful. Each comes with its remedy."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._advice.flow import Tag, Tags, is_rounded, update_tags
from optaxext._advice.misreading import contradicted_defaults, guesses_at_model, unlikely_readings
from optaxext._protocol.descriptions import all_states, description_of, unpack
from optaxext._protocol.notes import Notes, by_topic, collecting_notes
from optaxext._tree.axes import InferredAxes
from optaxext._tree.checks import is_traced
from optaxext._tree.dtypes import is_half
from optaxext._tree.layout import Layout
from optaxext._tree.paths import ANY_PATH, Leaves, quote_paths
from optaxext._wrappers.partition.transformation import ALL_FROZEN

_ORDERS = {
    Tag.CHANGED_AFTER_ROUNDING: "A link changes the updates after they have been rounded, which undoes the rounding. "
    "Put kahan_summation or stochastic_rounding last: optax.chain(optimizer, ox.kahan_summation()).",
    Tag.RAMP_CANCELLED: "A warmup or schedule comes before a link that normalises the updates, which cancels it. "
    "Put it after the optimizer: optax.chain(optimizer, ox.scale_by_warmup(steps)).",
    Tag.DECAY_AFTER_WINDOW: "Weight decay follows accumulate, so it acts on every micro-batch and not once a window. "
    "Put it inside: ox.accumulate(optax.chain(...), window).",
    Tag.STATE_AFTER_WINDOW: "An optimizer with moments follows accumulate, so it steps on every micro-batch, mostly on "
    "zeros. Put it inside: ox.accumulate(optimizer, window).",
}
_HALF_BRANCHES = (
    "One of Optax's wrappers, such as apply_if_finite, expects half-precision updates, and ours are float32. Use "
    "ox.skip_spikes in its place, or put the whole optimizer in ox.clip_globally(tx, None), which hands it float32."
)
_STUCK_SCALE = 1e-2


class SetupWarning(UserWarning):
    """A set-up that trains, but is slower or larger than it needs to be. `describe(tx, params).warnings` lists them.

    ```python
    import warnings, optaxext as ox

    with warnings.catch_warnings():
        warnings.simplefilter("error", ox.SetupWarning)  # each of them now raises
        tx = ox.config.build({"optimizer": "adamw", "learning_rate": 1e-3})
    ```
    """


class Review(NamedTuple):
    """What `review` found, in sentences.

    Attributes:
        mistakes: What would train wrongly.
        warnings: What is wasteful, or cannot be judged without the model.
        unrounded: About half-precision weights that nothing rounds, which `train_step` sees to by itself.
        notes: Those of `init`, with "decays" for Optax's links too.
    """

    mistakes: tuple[str, ...]
    warnings: tuple[str, ...]
    unrounded: tuple[str, ...]
    notes: Notes


def review(
    tx: optax.GradientTransformation,
    params: Any,
    read_model: Callable[[], InferredAxes | None] = lambda: None,
    extra: Mapping[str, Any] | None = None,
) -> Review:
    """What traces of `init` and `update` show about `tx` on these parameters, which may be abstract.

    `read_model` is called only if `tx` guesses what some leaf is. `extra` are the extra arguments of `update`.
    """
    leaves = Leaves.of(params)
    shapes = {path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for path, leaf in leaves.arrays.items()}
    with warnings.catch_warnings(action="ignore"), jax.numpy_dtype_promotion("standard"):
        with collecting_notes() as taken:
            traced = jax.jit(lambda arrays: tx.init(leaves.only(arrays))).trace(shapes)
        tags, found = _traced_update(tx, dataclasses.replace(leaves, arrays=shapes), traced.out_info, extra)
    states, notes = list(all_states(unpack(traced.out_info))), by_topic(taken)
    own_layouts = dict(notes.get("layout", {}))  # Optax's optimizers take no axes
    for state in states:
        for topic, values in description_of(state).reports.notes(state, shapes).items():
            notes[topic] = {**values, **notes.get(topic, {})}
    advised = notes | {"layout": own_layouts}
    model = (read_model() if guesses_at_model(advised) else None) or InferredAxes({})
    found += [*unlikely_readings(advised, shapes, model), *_wastes(notes, shapes, states)]
    mistakes = (*_orders(tags, shapes), *contradicted_defaults(advised, shapes, model))
    mistakes += tuple(_zero_matrices(notes, leaves.arrays))
    decays = {path: True for path, own in tags.items() if own & {Tag.WEIGHT, Tag.DECAYED}}
    notes["decays"] = notes.get("decays", {}) | decays
    return Review(mistakes, tuple(found), tuple(_unrounded(tags, shapes)), notes)


def refuse_harmful_order(tx: optax.GradientTransformation, prefix: str = "") -> None:
    """Raises a `ValueError` for a mistake in the order of links, which shows on any parameters."""
    probe, mistakes = Leaves.of({"probe": jax.ShapeDtypeStruct((2, 2), jnp.float32), ANY_PATH: None}), []
    with (
        contextlib.suppress(Exception),  # it needs the real parameters after all
        warnings.catch_warnings(action="ignore"),
        jax.numpy_dtype_promotion("standard"),
    ):
        state = jax.eval_shape(tx.init, probe.only(probe.arrays))
        mistakes = _orders(_traced_update(tx, probe, state, None)[0], {})
    if mistakes:
        raise ValueError(prefix + " ".join(mistakes))


def _traced_update(
    tx: Any, leaves: Leaves, state: Any, extra: Mapping[str, Any] | None
) -> tuple[dict[str, Tags], list[str]]:
    try:
        if extra is None:  # a link that follows the loss, as a plateau schedule does, needs it
            tx, extra = optax.with_extra_args_support(tx), {"value": jax.ShapeDtypeStruct((), jnp.float32)}
        return update_tags(tx, leaves, state, extra), []
    except Exception as error:  # `update` may need arguments, a mesh axis or a kind of tree that only its user has
        is_mismatch = "branches must have equal output types" in str(error)
        if is_mismatch and any(map(is_half, leaves.arrays.values())):
            return {}, [_HALF_BRANCHES]
        return {}, []


def _orders(tags: Mapping[str, Tags], shapes: Mapping[str, Any]) -> list[str]:
    """A rounding link passes the updates of wider weights through, so for those its place does not matter."""
    found: set[Tag] = set()
    for path, own in tags.items():
        is_wide = path in shapes and not is_half(shapes[path])
        found |= own - {Tag.CHANGED_AFTER_ROUNDING} if is_wide else own
    return [sentence for tag, sentence in _ORDERS.items() if tag in found]


def _unrounded(tags: Mapping[str, Tags], shapes: Mapping[str, Any]) -> Iterator[str]:
    narrow = []
    for path, own in tags.items():
        if Tag.GRADIENT in own and shapes[path].size and is_half(shapes[path]) and not is_rounded(own):
            narrow.append(path)
    if narrow:
        dtype = shapes[narrow[0]].dtype
        yield (
            f"{quote_paths(narrow)}: outside train_step, a {dtype} weight loses every update under about "
            f"{jnp.finfo(dtype).eps / 4:.1g} of its size. End the chain with ox.stochastic_rounding() or "
            'ox.kahan_summation("int8").'
        )


def _zero_matrices(notes: Notes, params: Mapping[str, Any]) -> Iterator[str]:
    def is_zero_matrix(path: str) -> bool:
        leaf = params[path]
        axes = notes.get("layout", {}).get(path, Layout(leaf.ndim)).within_layer
        if len(axes) < 2 or not leaf.size or is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
            return False
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            return not jnp.any(leaf)

    scales = {path: least for path, least in notes.get("least_scale", {}).items() if least is not None}
    zeros = [path for path, least in scales.items() if not is_traced(least) and least < _STUCK_SCALE]
    if zeros := list(filter(is_zero_matrix, zeros)):
        yield (
            f"{quote_paths(zeros)}: a matrix that starts at zero barely moves while steps are relative to its size, at "
            f"{float(scales[zeros[0]]):g} of the rate. Use ox.adafactor(rate), under which it learns, for "
            "all leaves or in a Group of its own. Or turn the parameter scale off, with a rate such as AdamW's."
        )


def _wastes(notes: Notes, shapes: Mapping[str, Any], states: list[Any]) -> Iterator[str]:
    frozen = notes.get("frozen", {})
    if shapes and shapes.keys() <= frozen.keys():
        yield ALL_FROZEN
    buffered: set[str] = set()
    for state in states:
        for field in description_of(state).buffers:
            buffered.update(getattr(state, field))
    if idle := [path for path in frozen if path in buffered]:
        yield (
            f"{quote_paths(idle)}: accumulate keeps {4 * sum(shapes[path].size for path in idle):,} bytes of buffer "
            "for frozen parameters. Pass it the frozen group's selector as ignore."
        )
    if missed := notes.get("missed_by_muon"):
        yield (
            f"{quote_paths(missed)}: Optax's muon leaves a kernel of more than two axes to NAdam. Pass it "
            "muon_weight_dimension_numbers (axes in a config), or use ox.normuon with Axes."
        )
