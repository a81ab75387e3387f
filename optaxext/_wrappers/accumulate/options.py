"""Options of `accumulate` that serve any rule, each as a rule around it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optaxext._tree.dtypes import as_float
from optaxext._wrappers.accumulate.micro_batch import MicroBatch, Rule, ask, rule_metrics, tell_closed
from optaxext._wrappers.accumulate.rules import NoiseScale, NoiseScaleState

_NOISE = NoiseScale()


@dataclasses.dataclass(frozen=True)
class NeverShrinking:
    """Closes when `rule` does, but not before the window is as long as the longest recent one."""

    rule: Rule

    def init(self) -> Any:
        return self.rule.init()

    def observe(self, state: Any, batch: MicroBatch) -> tuple[jax.Array, Any]:
        closes, state = ask(self.rule, state, batch)
        return closes & (batch.k >= batch.longest), state

    def close(self, state: Any) -> Any:
        return tell_closed(self.rule, state)

    def metrics(self, state: Any) -> Any:
        return rule_metrics(self.rule, state)


class MeasuredState(NamedTuple):
    rule: Any
    angle: jax.Array
    noise: NoiseScaleState


@dataclasses.dataclass(frozen=True)
class Measured:
    """Closes when `rule` does, and reports the angle and the noise scale, unless `rule` does."""

    rule: Rule

    def init(self) -> MeasuredState:
        return MeasuredState(self.rule.init(), as_float(0), _NOISE.init())

    def observe(self, state: MeasuredState, batch: MicroBatch) -> tuple[jax.Array, MeasuredState]:
        closes, own = ask(self.rule, state.rule, batch)
        angle = jnp.where(batch.k >= 2, batch.angle(), state.angle)
        return closes, MeasuredState(own, angle, _NOISE.observe(state.noise, batch)[1])

    def close(self, state: MeasuredState) -> MeasuredState:
        return MeasuredState(tell_closed(self.rule, state.rule), state.angle, _NOISE.close(state.noise))

    def metrics(self, state: MeasuredState) -> dict[str, Any]:
        # While noise hides the signal, the estimate of M is within its own error of 0, and may be negative.
        variance, signal = jnp.maximum(state.noise.variance, 0), jnp.abs(state.noise.signal)
        scale = variance / jnp.maximum(signal, jnp.maximum(1e-9 * variance, jnp.finfo(signal.dtype).tiny))
        return {"angle": state.angle, "noise_scale": scale, **rule_metrics(self.rule, state.rule)}
