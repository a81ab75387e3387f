"""What a step would hold and how long it would take under some measures, found without compiling it.

Measures are the means by which a plan saves memory, such as remat and tiles (`_plan/measures.py`). For each candidate,
only the forward and backward pass are traced, which is the quicker half of the step and the one that measures change.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from optaxext._plan.candidates import Outline
from optaxext._plan.estimate import Estimate, KeptGradients
from optaxext._plan.knapsack import Item
from optaxext._plan.measures import Measures
from optaxext._plan.search import PLAIN
from optaxext._program import calls
from optaxext._program.costs import constant_bytes, device_bytes, memory_profile, product_flops, without_calls
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.miscompiles import can_offload_residuals
from optaxext._program.work import Work, total_work, work_by_op
from optaxext._rewrite.batch_slices import CannotSlice, Slices
from optaxext._rewrite.keepable import Keepable, labels_in
from optaxext._rewrite.kept_gradients import find_skippable
from optaxext._rewrite.nested_scans import has_uneven_scan
from optaxext._rewrite.partly_kept import splittable
from optaxext._rewrite.remat import Keep
from optaxext._rewrite.tile_loops import warn_of_failure
from optaxext._step.batches import find_batch
from optaxext._step.halves import trace_model
from optaxext._step.passes import before_differentiation, prepare_model
from optaxext._step.pipeline import Outcome
from optaxext._step.reasons import Late, Reason
from optaxext._step.tracing import Call
from optaxext._step.whole_step import gradient_exchange, prices_for, shard_bytes, step_peak, step_seconds

# These three are chosen, not measured.
_REMAT_SURCHARGE = 1.03  # its barriers keep XLA from fusing, so a model as written wins a tie
_FEW_LAYERS = 4  # weights that are no larger than the inputs of so many layers count as small
_STACK_PASSES = 3  # copies into a scan's stack and out of it are two reads and two writes, of which XLA fuses one


@dataclasses.dataclass(frozen=True)
class PlainStep:
    """What a trace of the whole plain step shows beyond its model. It hardly depends on the batch's shape.

    Attributes:
        leaves: The leaves that a gradient moves.
        late: Those of them that step after the backward pass, with the reasons.
        constant_bytes: The arrays that the step closes over.
        optimizer_seconds: The time of all but the model.
        optimizer_flops: The arithmetic of the optimizer's own matrix products.
    """

    leaves: Sequence[str]
    late: Mapping[str, Reason]
    constant_bytes: int
    optimizer_seconds: float = 0.0
    optimizer_flops: int = 0


class Estimates:
    """The `Estimator` of one call. All figures are for one device.

    Attributes:
        prices: The device's prices.
        plain: What is known of the plain step.
        fixed_bytes: The arguments, the results and closed-over arrays, which no measure changes.
    """

    def __init__(self, call: Call, plain: PlainStep) -> None:
        self._call, self.plain, self.prices = call, plain, prices_for(call)
        self._leaves, self._late = plain.leaves, plain.late
        self.fixed_bytes = argument_bytes(call) + plain.constant_bytes
        self._traces: dict[Measures, Graph] = {}
        self._models: dict[Measures, Graph | None] = {}
        self._works: dict[Graph, dict[Op, Work]] = {}
        self._stored: dict[Graph, list[tuple[int, int]]] = {}
        self._known: dict[Measures, Estimate | None] = {}

    @classmethod
    def from_trace(cls, call: Call, closed: Any) -> "Estimates":
        """Starts from `closed`, the jaxpr of the whole step with no measures."""
        outcome = Outcome.of(closed)
        moving = {*outcome.in_backward, *outcome.after_backward}
        leaves = [leaf for leaf in call.leaf_positions if leaf in moving]
        estimates = cls(call, PlainStep(leaves, outcome.after_backward, constant_bytes(closed)))

        peak = step_peak(closed, call).nbytes
        estimates._known[PLAIN] = Estimate(peak, step_seconds(closed, call, peak))
        seconds = step_seconds(closed, call, 0) - estimates._seconds(estimates._model_or_trace(PLAIN))
        flops = sum(map(product_flops, calls.graph_of(closed).ops)) - estimates.plain_flops()
        estimates.plain = dataclasses.replace(estimates.plain, optimizer_seconds=seconds, optimizer_flops=flops)
        return estimates

    def plain_flops(self) -> int:
        """Returns the arithmetic of the plain step's matrix products."""
        model = self._model_or_trace(PLAIN)
        if any(op.name == calls.TILES for op in model.ops):  # the user's `tile`, whose products only a trace shows
            model = Graph.of(model.jaxpr())
        return self.plain.optimizer_flops + sum(map(product_flops, model.ops))

    def of(self, measures: Measures) -> Estimate | None:
        if measures not in self._known:
            model = self._model_or_trace(PLAIN) if measures == PLAIN else self.model(measures)
            self._known[measures] = None if model is None else self._estimate(measures, model)
        return self._known[measures]

    def least_bytes(self, measures: Measures) -> float:
        """Returns a lower bound on the temporaries, without tiling or slicing the model."""
        if (whole := self.model(_without_tiles_or_slices(measures))) is None:
            return math.inf
        slices = measures.slices.count if measures.slices else 1
        tile = min(measures.tile_bytes or math.inf, self.outline.largest_bytes / slices)
        if measures.remat is None and tile < self.outline.activation_bytes / slices:
            # Such tiles would recompute whole layers, unless one loop of them holds the forward and the backward pass.
            # That loop has one tile's gradients beside their sum.
            has_loops = any(op.name in ("scan", "while") for op in whole.ops)
            return math.inf if has_loops else 2 * sum(self._leaf_bytes.values())

        if whole not in self._stored:
            self._stored[whole] = list(_stored_sizes(whole))
        largest_untiled = (measures.tile_bytes or math.inf) * slices
        residuals = sum(nbytes for nbytes, layers in self._stored[whole] if nbytes <= layers * largest_untiled) / slices
        gradients = sum(nbytes for leaf, nbytes in self._leaf_bytes.items() if not self._steps_early(leaf, measures))
        if measures.slices:  # the gradients' sum lives through each slice's forward pass
            return gradients + residuals + tile
        return max(gradients, residuals + tile)  # the residuals may be gone when the gradients are complete

    def least_seconds(self, measures: Measures) -> float:
        """Returns a lower bound on the time, from the estimate of a simpler plan."""
        if measures.remat is Keep.ALL_INPUTS and measures.slices is None:
            return 0.0  # no plan is simpler, and with enough kept this one may beat the plain step
        if measures.remat is None:
            return self.plain.optimizer_seconds + self._seconds(self._model_or_trace(PLAIN))
        simpler = Measures(Keep.ALL_INPUTS, second_pass=measures.second_pass, fuses_attention=measures.fuses_attention)
        if (estimate := self.of(simpler)) is None:
            return 0.0
        seconds = estimate.seconds - estimate.allocation_seconds
        recomputing = sum(item.seconds for item in estimate.values)
        if measures.slices is not None:  # they may leave enough memory to recompute nothing
            return seconds - recomputing
        # Nested remat runs the layers' products once more, and offloading is taken to cost as much.
        saved_by_kept_gradients = max((kept.seconds for kept in estimate.gradients), default=0)
        return seconds + recomputing - saved_by_kept_gradients

    @functools.cached_property
    def outline(self) -> Outline:
        plain, call = self._model_or_trace(PLAIN), self._call
        products = [each for op in plain.ops for each in calls.nested_ops(op) if each.name in calls.PRODUCTS]
        # A result with a weight's shape is taken for its gradient. A mistake here only changes which tiles are offered.
        leaves = [jax.typeof(leaf) for leaf in jax.tree.leaves(call.params)]
        shapes = {tuple(sorted(leaf.shape[first:])) for leaf in leaves for first in (0, 1)}
        results = [op.outputs[0] for op in products]
        own = [value for value in results if tuple(sorted(value.shape)) not in shapes]
        sizes = collections.Counter(map(device_bytes, own or results))
        batch_size, batch_inputs = find_batch(call, plain)
        has_small_weights = sum(self._leaf_bytes.values()) <= _FEW_LAYERS * _activation_bytes(sizes)
        can_offload = can_offload_residuals(call.device.platform)
        # With small weights, slices save what offloading does, and need neither the host's memory nor its link.
        if can_offload and has_small_weights and self._can_slice(Slices(batch_size, batch_inputs)):
            can_offload = False
        return Outline(
            largest_bytes=max(sizes, default=0),
            activation_bytes=_activation_bytes(sizes),
            awaits_reduction=Late.GLOBAL_REDUCTION in self._late.values(),
            can_offload=can_offload,
            has_attention=call.attention_device is not None and any(op.name in calls.ATTENTION for op in products),
            batch_size=batch_size,
            batch_inputs=batch_inputs,
            has_uneven_scan=call.options.in_backward is not True and has_uneven_scan(plain),
        )

    def model(self, measures: Measures) -> Graph | None:
        """Returns the forward and backward pass under `measures.base`, or None if the model rules those out."""
        key = dataclasses.replace(measures.base, second_pass=False)
        if key not in self._models:
            self._models[key] = self._prepared(key)
        return self._models[key]

    def keepable(self, measures: Measures) -> Sequence[tuple[Keepable, int]]:
        """Lists the values that remat computes again, each with the number of iterations of the loops around it."""
        model = (
            self.model(_without_tiles_or_slices(measures))
            if measures.remat in (Keep.ALL_INPUTS, Keep.ON_HOST)
            else None
        )
        return [] if model is None else [pair for op in _backward_ops(model) for pair in labels_in(op)]

    def _can_slice(self, slices: Slices) -> bool:
        return slices.count > 1 and self.model(Measures(Keep.ALL_INPUTS, slices=slices)) is not None

    def _model_or_trace(self, measures: Measures) -> Graph:
        return self.model(measures) or without_calls(self._trace(measures))

    def _trace(self, measures: Measures) -> Graph:
        key = before_differentiation(measures)
        if key not in self._traces:
            self._traces[key] = trace_model(self._call, key, self._leaves)
        return self._traces[key]

    def _prepared(self, measures: Measures) -> Graph | None:
        try:
            model = self._trace(measures)
        except NotImplementedError:  # as for host memory under `jax_remat3`
            return None
        weights = {model.inputs[self._call.leaf_positions[leaf]] for leaf in self._leaves}
        try:
            model = prepare_model(model, len(model.results) - len(self._leaves), weights, measures)
        except CannotSlice:
            return None
        except Exception as error:  # the other measures may still fit
            warn_of_failure(error)
            return None
        return without_calls(model)

    def _estimate(self, measures: Measures, model: Graph) -> Estimate:
        gradients = dict(zip(self._leaves, model.results[len(model.results) - len(self._leaves) :], strict=True))
        early = {value for leaf, value in gradients.items() if self._steps_early(leaf, measures)}
        backward, seconds = _backward_ops(model), self._seconds(model)
        # A second pass needs all that the forward pass has left, so the first one frees none of it.
        lasting = _residuals(model) if measures.second_pass else []
        profile = memory_profile(Graph(model.inputs, model.ops, [*model.results, *lasting]), early)
        peak = max(profile, default=0)
        skippable: Sequence[KeptGradients] = ()
        if measures.second_pass:
            seconds += self._seconds(model, backward) + self.prices.seconds(gradient_exchange(self._call))
            if measures.remat is not Keep.ON_HOST:  # only a whole scan is known to fetch its stacks from the host
                skippable = self._kept_gradients(model, backward, list(gradients.values()))
            profile = [peak] * len(profile)
        seconds = (self.plain.optimizer_seconds + seconds) * (_REMAT_SURCHARGE if measures.remat else 1)
        allocation = self.prices.allocation_seconds(peak)
        items = self._items(measures, model, profile)
        return Estimate(max(1, peak), seconds + allocation, items, skippable, allocation)

    def _items(self, measures: Measures, model: Graph, profile: Sequence[int]) -> list[Item]:
        """Prices the values that remat could keep. `profile` has the bytes that are alive at each op."""
        slices = measures.slices.count if measures.slices else 1
        # A kept value lives until the op that would have computed it again, so it adds to the peak up to there.
        peak_so_far = [0, *itertools.accumulate(profile, max)]
        peak_while_alive: dict[str, int] = {}
        for at, op in enumerate(model.ops):
            peak_while_alive |= {label.name: peak_so_far[at + 1] for label, _ in labels_in(op)}

        items: dict[str, Item] = {}
        for label, iterations in self.keepable(measures):
            if label.nbytes / slices > (measures.tile_bytes or math.inf):  # what is made of it could not be tiled
                continue
            nbytes = label.nbytes * iterations
            copies = Work(moved_bytes=_STACK_PASSES * nbytes if iterations > 1 else 0)
            seconds = self.prices.seconds(label.work.times(iterations)) - self.prices.seconds(copies, nbytes / slices)
            beside = peak_while_alive.get(label.name, peak_so_far[-1])
            known = items.get(label.name, Item(label.name, nbytes=0, seconds=0.0, beside_bytes=beside))
            items[label.name] = known._replace(nbytes=known.nbytes + nbytes // slices, seconds=known.seconds + seconds)
        lengths = splittable(model) if items else {}
        return [item._replace(layers=lengths.get(name, 1)) for name, item in items.items() if item.seconds > 0]

    def _kept_gradients(self, model: Graph, backward: Sequence[Op], gradients: Sequence[Value]) -> list[KeptGradients]:
        """Prices each place at which a second pass could end, if the first kept the gradients beyond it."""
        before = [0.0, *itertools.accumulate(self._seconds(model, [op]) for op in backward)]
        places, options = {op: at for at, op in enumerate(backward)}, []
        for skipped in find_skippable(model, backward, gradients):
            first = places[skipped.ops[0]] if skipped.ops else 0
            seconds = before[first + len(skipped.ops)] - before[first]
            if skipped.scan is not None:
                seconds += self._seconds(model, [skipped.scan]) * skipped.layers / skipped.scan.params["length"]
            options.append(KeptGradients(skipped.nbytes, seconds))
        most = max((option.seconds for option in options), default=0)
        worthwhile = []
        for option in options:
            if option.seconds > 0:
                saved = option.seconds - self.prices.allocation_seconds(option.nbytes)
                worthwhile.append(KeptGradients(option.nbytes, saved, share=option.seconds / most))
        return worthwhile

    def _seconds(self, model: Graph, ops: Sequence[Op] | None = None) -> float:
        if model not in self._works:
            self._works[model] = work_by_op(model)
        return self.prices.seconds(total_work(self._works[model][op] for op in (model.ops if ops is None else ops)))

    def _steps_early(self, leaf: str, measures: Measures) -> bool:
        if measures.slices is not None:
            return False
        return leaf not in self._late or (measures.second_pass and self._late[leaf] is Late.GLOBAL_REDUCTION)

    @functools.cached_property
    def _leaf_bytes(self) -> Mapping[str, int]:
        params, positions = jax.tree.leaves(self._call.params), self._call.leaf_positions
        return {leaf: shard_bytes(params[positions[leaf]]) for leaf in self._leaves}


def argument_bytes(call: Call) -> int:
    """Returns what a step holds whatever its plan, but for the arrays that its loss closes over."""
    params, state, *others = call.traced
    stored = sum(map(shard_bytes, jax.tree.leaves((params, state))))
    return sum(map(shard_bytes, jax.tree.leaves(others))) + stored * (1 if call.options.donate else 2)


def _without_tiles_or_slices(measures: Measures) -> Measures:
    return Measures(measures.remat, fuses_attention=measures.fuses_attention)


def _activation_bytes(sizes: collections.Counter[int]) -> int:
    """What passes between two layers is the commonest size of a product's result."""
    return max(sizes, key=lambda size: (sizes[size], -size), default=0)


def _backward_ops(model: Graph) -> list[Op]:
    seeded = model.descendants(model.inputs[-1:])  # the last input is the loss's cotangent
    return [op for op in model.ops if not seeded.isdisjoint(op.outputs)]


def _residuals(model: Graph) -> list[Value]:
    """Lists what the backward pass reads of the forward one."""
    backward = dict.fromkeys(_backward_ops(model))
    read = dict.fromkeys(value for op in backward for value in op.inputs)
    return [value for value in read if value in model.producers and model.producers[value] not in backward]


def _stored_sizes(model: Graph) -> Iterator[tuple[int, int]]:
    """Yields the size of each residual that surely exists unless it is tiled, and the number of layers in it."""
    for value in _residuals(model):
        op = model.producers[value]
        if op.name == "scan":
            yield device_bytes(value), op.params["length"]
        elif op.name in calls.PRODUCTS or any(user.name == "fence" for user in model.users[value]):
            yield device_bytes(value), 1
