"""A training step that steps each layer as soon as its gradient is complete."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
import optax

from optaxext._protocol.wrapping import as_transformation
from optaxext._step.options import Options, as_limit
from optaxext._step.step import TrainStep
from optaxext._tree.checks import check_choice, check_flag


def train_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    in_backward: bool | Literal["auto"] = "auto",
    donate: bool = True,
    memory_limit: float | str | None = None,
    static_argnums: int | Sequence[int] = (),
    loss_argnames: str | Sequence[str] = (),
    pass_value: bool = False,
    out_shardings: Any = None,
    fuse_attention: bool = True,
    on_nonfinite: Literal["skip", "propagate"] = "skip",
) -> jax.stages.Wrapped:
    """A jitted `step(params, state, *args, **extra) -> params, state, loss` that never holds all gradients at once.

    It returns what `jax.value_and_grad`, `tx.update` and `optax.apply_updates` return, up to rounding. But it skips a
    batch whose loss or gradient is not finite, and it rounds half-precision weights without bias. `describe_step` says
    which leaves step inside the backward pass, and why the others do not.

    A keyword argument goes to whichever of `loss_fn` and `tx.update` names it, and is an error if neither does. The
    first call raises a `ValueError` for a set-up that would train wrongly, such as scanned layers without `axes=`, and
    gives a `SetupWarning` for one that is only slow or large.

    `params` may hold integers, keys and leaves that are no arrays, as an Equinox module does. They come back unchanged.

    ```python
    import jax, jax.numpy as jnp, optaxext as ox

    def loss_fn(params, x):
        x, _ = jax.lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, params["layers"])
        return jnp.mean(x**2)

    params = {"layers": jnp.full((4, 128, 128), 0.01)}
    tx = ox.adafactor(1e-2, axes={"layers": ox.Axes(stack=0)})
    step = ox.train_step(loss_fn, tx)
    params, state, loss = step(params, tx.init(params), jnp.ones((8, 128)))
    ```

    Args:
        loss_fn: `loss_fn(params, *args)` returns the loss, or with `has_aux` the pair (loss, aux).
        tx: Any transformation.
        has_aux: Whether `loss_fn` returns a pair. The step then returns that pair in place of the loss.
        in_backward: "auto" steps a leaf inside the backward pass wherever one pass suffices. True also pays for an
            earlier pass where `tx` needs a global reduction, such as the gradients' norm, and raises if a stack of
            layers still cannot be stepped in its loop. False gives the plain step.
        donate: Whether the step overwrites `params` and `state`. Without that, both exist twice.
        memory_limit: The bytes that the step may use on one device: a number, a text such as "24GiB", "device" for
            all that the device has free, or a share of that such as "90%". The step takes the fastest plan that fits:
            remat that keeps what the limit allows, tiles, slices of the batch, a second backward pass, and on an
            accelerator host memory. If none does, its first call raises a `MemoryLimitError` before anything is
            donated.
        static_argnums: The arguments of `loss_fn` that are not traced. 1 is the first after `params`.
        loss_argnames: Keyword arguments that go to `loss_fn` alone, even if the optimizer has one of that name.
        pass_value: Whether `tx.update` gets this step's loss as `value`.
        out_shardings: The shardings of the step's three results, as `jax.jit` takes them.
        fuse_attention: Whether the model's attention runs fused, as under `fuse_attention`.
        on_nonfinite: "skip" leaves the weights and moments as they were if the loss is not finite, and those of a layer
            if its gradient is not. Counters may advance. A run that keeps skipping gives a `RuntimeWarning`.
            "propagate" lets NaNs in, as the plain step does.

    Returns:
        The step. It has `lower` and `trace`, as a jitted function does.
    """
    if not callable(loss_fn):
        raise ValueError(f"loss_fn must be a function of (params, *args), got {loss_fn!r}. Pass the function itself.")
    check_flag("has_aux", has_aux)
    check_flag("donate", donate)
    check_flag("pass_value", pass_value)
    check_flag("fuse_attention", fuse_attention)
    check_choice("on_nonfinite", on_nonfinite, ("skip", "propagate"))
    if not isinstance(in_backward, bool | np.bool_) and not (isinstance(in_backward, str) and in_backward == "auto"):
        raise ValueError(f'in_backward must be True, False or "auto", got {in_backward!r}. Pass "auto" if in doubt.')
    mode = in_backward if isinstance(in_backward, str) else bool(in_backward)
    numbers = _listed("static_argnums", static_argnums, int, "positions from 1, the first argument after params")
    if any(number < 1 for number in numbers):
        raise ValueError(
            f"static_argnums must be positive, got {static_argnums!r}. 1 is the first argument after params."
        )
    names = _listed("loss_argnames", loss_argnames, str, "the names of loss_fn's keyword arguments")
    options = Options(
        loss_fn=loss_fn,
        tx=as_transformation("tx", tx),
        has_aux=bool(has_aux),
        in_backward=mode,
        donate=bool(donate),
        memory_limit=as_limit(memory_limit),
        static_argnums=numbers,
        loss_argnames=names,
        pass_value=bool(pass_value),
        out_shardings=out_shardings,
        fuse_attention=bool(fuse_attention),
        on_nonfinite=on_nonfinite,
    )
    return TrainStep(options)


def _listed(name: str, value: Any, kind: type, wanted: str) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list | set | frozenset | range) else (value,)
    if not all(isinstance(each, kind) and not isinstance(each, bool) for each in values):
        raise ValueError(f"{name} must be one {kind.__name__} or several, got {value!r}. Pass {wanted}.")
    return values
