"""Gradient accumulation in one buffer, with the inner optimizer run once a window.

The buffer holds the window's weighted mean. When the window closes, the inner update overwrites it in place, and the
next window's first micro-batch overwrites that. So a step stores nothing else of the parameters' size.
"""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxext._math.angles import add_to_mean
from optaxext._math.control import as_flag, branch, overwrite_if
from optaxext._math.reads import scale
from optaxext._program.zeros import constant_zeros
from optaxext._protocol.annotations import Event, annotate
from optaxext._protocol.data_clock import Span, WindowInfo, as_weight
from optaxext._protocol.extensions import as_inner, extension_of
from optaxext._protocol.inputs import Inputs, check_state_shapes
from optaxext._protocol.wrapping import dense_gradients, init_inner, update_inner, zero_updates
from optaxext._tree.dtypes import as_float, cast_like, update_dtype
from optaxext._tree.paths import Leaves
from optaxext._tree.selectors import require_match, select
from optaxext._tree.sharding import refuse_split, zeros_for
from optaxext._wrappers.accumulate.group_weights import GroupWeights, init_group_shares
from optaxext._wrappers.accumulate.micro_batch import MicroBatch, Rule
from optaxext._wrappers.accumulate.state import AccumulateExtension, AccumulateState
from optaxext._wrappers.accumulate.tally import Tally, init_tally, next_span, widened
from optaxext._wrappers.accumulate.window import Verdict, advance, device_local, init_window, judge, lengths
from optaxext._wrappers.dropped_steps import old_where_nan
from optaxext._wrappers.joined_devices import joined_axes
from optaxext._wrappers.loss_scale import has_loss_scale
from optaxext._wrappers.partition.membership import ActiveGroups, active_groups, members_to_keep, outdated_state

Arrays = dict[str, jax.Array]
InnerStep = Callable[[Arrays, Any], tuple[Arrays, Any]]


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """The checked arguments of `accumulate`, and the steps of its algorithm."""

    inner: optax.GradientTransformationExtraArgs
    rule: Rule
    has_buffer: bool
    ignore: Any
    on_nonfinite: str
    axes: tuple[Hashable, ...]
    averaged: tuple[str, ...]
    read_divisors: Callable[..., Any] | None

    def init(self, leaves: Leaves) -> AccumulateState:
        if self.ignore is not None and self.ignore != []:
            require_match("ignore", self.ignore, leaves.selectable)
        paths = self._accumulated_paths(leaves.arrays) if self.has_buffer else []
        buffer = {path: zeros_for(leaves.nodes[path], update_dtype(leaves.arrays[path])) for path in paths}
        window, progress = init_window(self.rule, self.axes)
        inner_state = init_inner(self.inner, leaves, leaves.arrays)
        extension = AccumulateExtension(
            inner_state,
            tally=init_tally(inner_state, window.rule),
            extras=device_local({name: as_float(0) for name in self.averaged}, self.axes) or None,
            members=members_to_keep(self.inner, inner_state, leaves),
            group_shares=init_group_shares(inner_state) if self.has_buffer else None,
        )
        return AccumulateState(device_local(buffer, self.axes), window, progress, as_inner(extension))

    def update(
        self, inputs: Inputs, state: AccumulateState, /, *, weight: Any = 1.0, flush: Any = False, **extra: Any
    ) -> tuple[Arrays, AccumulateState]:
        refuse_split("accumulate", inputs.grads, inputs.params, replicas=self.axes)
        _refuse_typos(extra.keys() - set(self.averaged), self.inner)
        old = extension_of(state, AccumulateExtension)
        policy = self._policy(old.inner)
        groups = active_groups(old.inner, old.members, inputs.subjects, extra.get("active"))
        if groups.active and self.has_buffer and old.group_shares is None and init_group_shares(old.inner):
            raise outdated_state()
        counted = groups.counted(dense_gradients(inputs))
        paths = self._accumulated_paths(inputs.stored.arrays)
        grads = {path: annotate(counted[path], Event.ENTERS_WINDOW) for path in paths}
        means = _read_buffer(state, grads) if self.has_buffer else zero_updates(inputs, grads)

        # Decide whether the micro-batch counts, and whether it closes the window.
        batch, span = self._micro_batch(inputs, state, groups, grads, means, weight)
        voters = self._voters(inputs, old.inner, extra)
        flush = as_flag("flush", flush)
        verdict = judge(self.rule, state.window, batch, flush, on_nonfinite=policy, axes=voters)

        # Add it to the window.
        group_weights = GroupWeights.after(groups, old.group_shares, batch, verdict)
        if policy == "restart":  # the state stays finite, although the window is lost
            grads = _finite(grads)
        shares = dict.fromkeys(grads, verdict.share) | group_weights.shares
        means = {path: add_to_mean(means[path], grads[path], shares[path], verdict.counts) for path in grads}
        extras = {name: _averaged(name, extra, (old.extras or {})[name], verdict) for name in self.averaged}
        span = widened(old.tally, state.window, span, verdict) if old.tally and span else None
        total = self._over_devices(verdict.window.weight)

        # Run `inner` if the window closes.
        passed = extra | group_weights.active(self._over_devices)
        for name, mean in extras.items():
            passed[name] = self._over_devices(mean * (verdict.window.weight / total))
        step = functools.partial(self._step_inner, inputs, passed, WindowInfo(total, span), voters)
        if self.axes:
            steps, inner_state = _close_across_devices(step, means, old.inner, verdict, inputs, self.axes)
        else:
            steps, means, inner_state = _close_in_place(step, means, old.inner, verdict, inputs)

        window, progress = advance(self.rule, verdict, state.progress, self.axes)
        buffer = {path: means[path] for path in state.buffer}
        if policy == "emit":
            buffer = _finite(buffer)
        new = old._replace(
            inner=inner_state,
            tally=Tally(*span) if span else None,
            extras=extras or None,
            group_shares=group_weights.recorded(old.group_shares, total, window.size > 0, self._over_devices),
        )
        steps = {path: annotate(step, Event.LEAVES_WINDOW) for path, step in steps.items()}
        return steps, AccumulateState(buffer, window, progress, as_inner(new))

    def _policy(self, inner_state: Any) -> str:
        """What a gradient that is not finite does. A loss scale inside must see it, or the scale would never shrink."""
        return "emit" if has_loss_scale(inner_state) else self.on_nonfinite

    def _accumulated_paths(self, leaves: Mapping[str, Any]) -> list[str]:
        ignored = set() if self.ignore is None else select(self.ignore, leaves)
        return [path for path, leaf in leaves.items() if path not in ignored and leaf.size]

    def _micro_batch(
        self, inputs: Inputs, state: AccumulateState, groups: ActiveGroups, grads: Arrays, means: Arrays, weight: Any
    ) -> tuple[MicroBatch, Span | None]:
        """What the rule is shown, and the micro-batch's place in the data if a clock needs it."""
        window, progress, old = state.window, state.progress, extension_of(state, AccumulateExtension)
        span = None
        if inputs.context.window:  # the micro-batch is a whole window of an accumulator further out
            weight, span = inputs.context.window
        elif old.tally:
            span = next_span(old.tally, window, progress, weight, self.axes)
        shown = {path: grad for path, grad in grads.items() if path not in groups.frozen}
        earlier = groups.counted({path: means[path] for path in shown})
        divisors = self.read_divisors(inputs, old.inner, shown) if self.read_divisors else None
        k, longest = optax.safe_increment(window.size), jnp.max(lengths(progress.windows))
        batch = MicroBatch(k, progress.steps, as_weight(weight), window.weight, shown, earlier, longest, span, divisors)
        return batch, span

    def _voters(self, inputs: Inputs, inner_state: Any, extra: Mapping[str, Any]) -> tuple[Hashable, ...]:
        """The axes of the devices that must close a window together."""
        passed = {**extra, **dict.fromkeys(self.averaged, as_float(1))}
        joined = joined_axes(self.inner, inputs, inner_state, passed)
        return tuple(dict.fromkeys((*self.axes, *joined)))

    def _step_inner(
        self,
        inputs: Inputs,
        extra: Mapping[str, Any],
        window: WindowInfo,
        voters: tuple[Hashable, ...],
        means: Arrays,
        inner_state: Any,
    ) -> tuple[Arrays, Any]:
        ignored = zero_updates(inputs, [path for path in inputs.subjects if path not in means])
        if voters != self.axes:  # another device may close a window in which this one had no data
            means = {path: jnp.where(window.weight > 0, mean, 0) for path, mean in means.items()}
        steps, new = update_inner(self.inner, inputs, ignored | means, inner_state, extra, window=window)
        if self._policy(inner_state) == "emit":
            new = cast_like(new, old_where_nan(new, inner_state))  # unless something inside has dropped the step
        return steps, new

    def _over_devices(self, amount: jax.Array) -> jax.Array:
        """The sum over the devices."""
        return lax.psum(device_local(amount, self.axes), self.axes) if self.axes else amount


def _refuse_typos(names: set[str], inner: optax.GradientTransformationExtraArgs) -> None:
    """A misspelt `weight` or `flush` would be passed on, and ignored there. One that `inner` names is its own."""
    for name in sorted(names):
        meant = difflib.get_close_matches(name.lower(), ("weight", "flush"), n=1, cutoff=0.8)
        if meant and name not in inspect.signature(inner.update).parameters:
            raise ValueError(
                f"accumulate does not read {name}=. Did you mean {meant[0]}=? If it is for the optimizer inside, give "
                "it a name that is less alike."
            )


def _averaged(name: str, extra: Mapping[str, Any], mean: jax.Array, verdict: Verdict) -> jax.Array:
    if extra.get(name) is None or jnp.ndim(extra[name]):
        raise ValueError(f"average names {name!r}, so update needs one number for it. Pass {name}= on every call.")
    return add_to_mean(mean, as_float(extra[name]), verdict.share, verdict.counts & verdict.accepted)


def _finite(arrays: Arrays) -> Arrays:
    return {path: jnp.where(jnp.isfinite(array), array, 0) for path, array in arrays.items()}


def _read_buffer(state: AccumulateState, grads: Arrays) -> Arrays:
    shapes = {path: grad.shape for path, grad in grads.items()}
    check_state_shapes("accumulate", dict.fromkeys(state.buffer, "no buffer") | shapes, state.buffer)
    return state.buffer


def _close_in_place(
    step: InnerStep, means: Arrays, inner_state: Any, verdict: Verdict, inputs: Inputs
) -> tuple[Arrays, Arrays, Any]:
    """The updates, what the buffer now holds, and the inner state."""
    # Weight decay may move an ignored leaf, so its update leaves the loop too, unless it is sure to be zero.
    ignored = inputs.subjects.keys() - means.keys()
    moving = sorted(ignored and ignored - constant_zeros(lambda: step(means, inner_state)[0]))

    def overwrite(carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
        updates, new_state = step({path: carry[0][path] for path in means}, carry[1])
        return {path: updates[path] for path in carry[0]}, new_state

    held, inner_state = overwrite_if(verdict.closes, overwrite, (means | zero_updates(inputs, moving), inner_state))
    return {path: jnp.where(verdict.closes, update, 0) for path, update in held.items()}, held, inner_state


def _close_across_devices(
    step: InnerStep, means: Arrays, inner_state: Any, verdict: Verdict, inputs: Inputs, axes: tuple[Hashable, ...]
) -> tuple[Arrays, Any]:
    """The updates are the same on every device and the buffers are not, so here they cannot share memory."""

    def close() -> tuple[Arrays, Any]:
        weight = device_local(verdict.window.weight, axes)
        share = weight / lax.psum(weight, axes)
        parts = {path: jnp.where(weight > 0, scale(mean, share), 0) for path, mean in means.items()}
        return step(lax.psum(parts, axes), inner_state)

    return branch(verdict.closes, close, lambda: (zero_updates(inputs, inputs.subjects), inner_state))
