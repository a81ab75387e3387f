"""The rules that decide when a window closes.

G_k is the weighted sum of a window's first k gradients, and a_k the angle between G_(k-1) and G_k.
"""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._math.control import branch, choose
from optaxext._protocol.inputs import value_at
from optaxext._tree.checks import check_choice, check_count, check_positive, check_range, static_count
from optaxext._tree.dtypes import Scalar, as_float
from optaxext._wrappers.accumulate.micro_batch import MicroBatch

# How far above and below the usual a squared gradient may lie before `NoiseScale` takes it for an outlier.
_FAR_ABOVE, _FAR_BELOW = 64, 256


@dataclasses.dataclass(frozen=True)
class FixedWindow:
    """A number of micro-batches, or a schedule of applied steps that gives one."""

    size: optax.ScalarOrSchedule

    def init(self) -> None:
        return None

    def observe(self, state: None, batch: MicroBatch) -> tuple[jax.Array, None]:
        return as_float(batch.k) >= value_at(self.size, batch.steps), state


class AngleThresholdState(NamedTuple):
    angle: jax.Array


@dataclasses.dataclass(frozen=True)
class AngleThreshold:
    """Closes the window once a micro-batch turns the whole gradient by at most `degrees`: k >= 2 and a_k <= degrees.

    Noisier gradients turn it further, and so get longer windows, of up to `max_batches`.

    ```python
    import optaxext as ox

    tx = ox.accumulate(ox.adafactor(1e-2), ox.AngleThreshold(20.0))
    ```

    Args:
        degrees: The largest turn that closes a window. Smaller angles give longer windows.
        max_batches: The longest window.
    """

    degrees: Scalar = 20.0
    _: dataclasses.KW_ONLY
    max_batches: int = 32

    def __post_init__(self) -> None:
        check_range("degrees", self.degrees, 0, 180, ends="(]", hint="Pass an angle in degrees, such as 20.0.")
        check_count("max_batches", self.max_batches, 1)

    def init(self) -> AngleThresholdState:
        return AngleThresholdState(as_float(0))

    def observe(self, state: AngleThresholdState, batch: MicroBatch) -> tuple[jax.Array, AngleThresholdState]:
        angle = branch(batch.k >= 2, batch.angle, lambda: state.angle)
        is_steady = (batch.k >= 2) & (angle <= as_float(self.degrees))
        return is_steady | _is_full(batch, self.max_batches), AngleThresholdState(angle)

    def metrics(self, state: AngleThresholdState) -> dict[str, jax.Array]:
        return {"angle": state.angle}


class GradientDirectionState(NamedTuple):
    """`reference` and `settled` have one entry for each watched unit."""

    angle: jax.Array  # the mean over the watched units
    has_reference: jax.Array
    reference: jax.Array  # the least angle so far, or the latest for stop="falling"
    settled: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientDirection:
    """Closes the window once the gradient's direction has stopped settling (Xu et al., ACL 2020).

    That is when every watched unit has, at some k >= 3, had a_k >= alpha min(a_2, ..., a_(k-1)).

    ```python
    import optaxext as ox

    tx = ox.accumulate(ox.adafactor(1e-2), ox.GradientDirection(alpha=1.1))
    ```

    Args:
        alpha: The paper uses 1.1. The default, chosen in the accumulation study, closes sooner: under pure noise
            a_3 / a_2 is 0.78.
        poll: How many leaves of rank 2 or more to watch (any leaves, if there are none), drawn afresh for each window.
            None watches the whole tree as one vector.
        max_batches: The longest window.
        check_every: Angles are measured, and compared, at every n-th micro-batch only.
        stop: "falling" asks for a_k < a_(k-1) instead, which in practice is a window of 3.
        seed: Of the draw.
    """

    alpha: Scalar = 0.75
    poll: int | None = 8
    max_batches: int = 10
    check_every: int = 1
    stop: Literal["rising", "falling"] = "rising"
    seed: int = 0

    def __post_init__(self) -> None:
        check_positive("alpha", self.alpha, hint="Pass 0.75, or the paper's 1.1.")
        if self.poll is not None:
            static_count("poll", self.poll, 1, hint="Pass None to watch the whole tree.")
        check_count("max_batches", self.max_batches, 1)
        check_count("check_every", self.check_every, 1)
        check_choice("stop", self.stop, ("rising", "falling"))
        check_count("seed", self.seed, high=2**32 - 1)

    def init(self) -> GradientDirectionState:
        units = int(self.poll or 1)
        return GradientDirectionState(as_float(0), jnp.zeros((), bool), jnp.zeros(units), jnp.zeros(units, bool))

    def observe(self, state: GradientDirectionState, batch: MicroBatch) -> tuple[jax.Array, GradientDirectionState]:
        looks = (batch.k >= 2) & (batch.k % jnp.asarray(self.check_every, batch.k.dtype) == 0)
        state = branch(looks, lambda: self._compare(state, self._angles(batch)), lambda: state)
        return jnp.all(state.settled) | _is_full(batch, self.max_batches), state

    def close(self, state: GradientDirectionState) -> GradientDirectionState:
        return self.init()._replace(angle=state.angle)

    def metrics(self, state: GradientDirectionState) -> dict[str, jax.Array]:
        return {"angle": state.angle}

    def _angles(self, batch: MicroBatch) -> jax.Array:
        paths = sorted(path for path, grad in batch.grads.items() if grad.size)
        paths = [path for path in paths if batch.grads[path].ndim >= 2] or paths
        if self.poll is None or not paths:
            return batch.angle()[None]
        if len(paths) <= self.poll:
            return jnp.stack([batch.angle(path) for path in paths])
        key = jax.random.fold_in(jax.random.key(jnp.asarray(self.seed, jnp.uint32)), batch.steps)
        drawn = jax.random.permutation(key, len(paths))[: int(self.poll)]
        is_drawn = jnp.zeros(len(paths), bool).at[drawn].set(True)
        angles = [
            branch(is_drawn[index], functools.partial(batch.angle, path), lambda: as_float(0))
            for index, path in enumerate(paths)
        ]
        return jnp.stack(angles)[drawn]

    def _compare(self, state: GradientDirectionState, watched: jax.Array) -> GradientDirectionState:
        # With fewer leaves than `poll`, watching some twice changes no decision.
        angles = jnp.resize(watched, state.reference.shape)
        if self.stop == "falling":
            stops, reference = angles < state.reference, angles
        else:
            stops = angles >= as_float(self.alpha) * state.reference
            reference = jnp.where(state.has_reference, jnp.minimum(state.reference, angles), angles)
        settled = state.settled | (state.has_reference & stops)
        return GradientDirectionState(jnp.mean(watched), jnp.ones((), bool), reference, settled)


class NoiseScaleState(NamedTuple):
    """Weighted gradients are counted in units of the first one's norm, so that their squares stay in range."""

    variance: jax.Array  # V
    signal: jax.Array  # M
    unit_weight: jax.Array
    batches: jax.Array  # k
    squares: jax.Array  # Q
    total_square: jax.Array  # |G_k|^2


@dataclasses.dataclass(frozen=True)
class NoiseScale:
    """Sizes windows by the gradient noise scale V / M (McCandlish et al., 2018): k >= 2 and k M >= factor V.

    V and M start at 0. With Q the sum of the window's squared weighted gradients, each close sets

        V = decay V + (Q - |G|^2 / k) / (k - 1)
        M = decay M + (|G|^2 - Q) / (k (k - 1))

    A window is left out of both if it holds a gradient of over 8 times the usual norm.

    ```python
    import optaxext as ox

    tx = ox.accumulate(ox.adafactor(1e-2), ox.NoiseScale(0.25, max_batches=64))
    ```

    Args:
        factor: The window's length, as a share of the noise scale in micro-batches.
        max_batches: The longest window.
        decay: Of V and M, for each window.
    """

    factor: Scalar = 0.25
    _: dataclasses.KW_ONLY
    max_batches: int = 32
    decay: Scalar = 0.95

    def __post_init__(self) -> None:
        check_positive("factor", self.factor, hint="Pass the window as a fraction of the noise scale, such as 0.25.")
        check_count("max_batches", self.max_batches, 1)
        check_range("decay", self.decay, 0, 1)

    def init(self) -> NoiseScaleState:
        return NoiseScaleState(*(as_float(0) for _ in NoiseScaleState._fields))

    def observe(self, state: NoiseScaleState, batch: MicroBatch) -> tuple[jax.Array, NoiseScaleState]:
        (old, cross, new), factor = batch.scaled_products()
        largest = jnp.finfo(new.dtype).max
        is_blank = (state.variance + state.signal == 0) & (state.squares == 0) & (new > 0)
        unit = jnp.where(is_blank, jnp.minimum(batch.weight * (jnp.sqrt(new) / factor), largest), state.unit_weight)
        earlier, own = (
            jnp.fmin(weight / jnp.maximum(unit, jnp.finfo(new.dtype).tiny) / factor, largest)
            for weight in (batch.earlier_weight, batch.weight)
        )
        square = own * (own * new)
        total = earlier * (earlier * old) + 2 * (earlier * (own * cross)) + square
        squares = jnp.minimum(state.squares + square, largest)

        # V + M is the decayed sum of each window's mean square.
        decay = as_float(self.decay)
        usual = (state.variance + state.signal) * (1 - decay) / (1 - decay ** as_float(jnp.maximum(batch.steps, 1)))
        is_outlier = (usual > 0) & (square > _FAR_ABOVE * usual)
        # Several in a window are a lasting rise, which the unit follows.
        unit = jnp.where(is_outlier & (state.squares == largest), jnp.minimum(2 * unit, largest), unit)
        # Far smaller gradients show that the averages began with an outlier, so they begin again.
        is_stale = (batch.k >= 2) & (new > 0) & (squares / (state.batches + 1) < usual / _FAR_BELOW)
        state = NoiseScaleState(
            variance=jnp.where(is_stale, 0, state.variance),
            signal=jnp.where(is_stale, 0, state.signal),
            unit_weight=unit,
            batches=state.batches + 1,
            squares=jnp.where(is_outlier | is_stale, largest, squares),
            total_square=jnp.fmin(jnp.abs(total), largest),
        )
        is_enough = (batch.k >= 2) & (as_float(batch.k) * state.signal >= as_float(self.factor) * state.variance)
        return is_enough | _is_full(batch, self.max_batches), state

    def close(self, state: NoiseScaleState) -> NoiseScaleState:
        k, decay = jnp.maximum(state.batches, 2), as_float(self.decay)
        variance = decay * state.variance + (state.squares - state.total_square / k) / (k - 1)
        signal = decay * state.signal + (state.total_square - state.squares) / (k * (k - 1))
        # `observe` gives a window with an outlier the largest Q. It would dominate both averages for hundreds of steps.
        in_range = jnp.maximum(state.squares, state.total_square) < 2.0**-10 * jnp.finfo(k.dtype).max
        variance, signal = choose((state.batches >= 2) & in_range, (variance, signal), state[:2])
        return self.init()._replace(variance=variance, signal=signal, unit_weight=state.unit_weight)

    def metrics(self, state: NoiseScaleState) -> dict[str, jax.Array]:
        # Under heavy noise the estimate of M may be negative. The scale is then beyond what the windows can measure.
        beyond = jnp.where(state.variance > 0, as_float(self.max_batches) / as_float(self.factor), 0)
        measured = jnp.maximum(state.variance, 0) / jnp.where(state.signal > 0, state.signal, 1)
        return {"noise_scale": jnp.where(state.signal > 0, measured, beyond)}


def _is_full(batch: MicroBatch, max_batches: int) -> jax.Array:
    return batch.k >= jnp.asarray(max_batches, batch.k.dtype)
