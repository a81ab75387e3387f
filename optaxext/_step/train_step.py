"""A training step that steps each layer as soon as its gradient is complete."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import partial_eval

from optaxext._advice.reviewed_step import ReviewedStep
from optaxext._protocol.wrapping import as_transformation
from optaxext._step import reasons
from optaxext._step.graph import Graph, effects
from optaxext._step.opening import GRADIENT_PREFIX
from optaxext._step.plan import Plan, rewrite
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.checks import check_flag
from optaxext._tree.paths import Leaves, quote_paths


def train_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    in_backward: bool | Literal["auto"] = "auto",
    donate: bool = True,
) -> jax.stages.Wrapped:
    """A jitted `step(params, state, *args, **extra) -> params, state, loss` that never holds all gradients at once.

    It returns what `jax.value_and_grad`, `tx.update` and `optax.apply_updates` return, up to rounding. `describe_step`
    says which leaves step inside the backward pass, and why the others do not. Its first call gives the warnings of
    `describe`, as `SetupWarning`s.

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
        tx: Any transformation. The step's keyword arguments go to its `update`.
        has_aux: Whether `loss_fn` returns a pair. The step then returns that pair in place of the loss.
        in_backward: "auto" steps a leaf inside the backward pass wherever one pass suffices. True also pays for an
            earlier pass where `tx` needs a figure of the whole gradient, such as its norm, and raises if a scanned leaf
            still cannot be stepped in its loop. False gives the plain step.
        donate: Whether the step overwrites `params` and `state`. Without that, it needs room for both twice.
    """
    if not callable(loss_fn):
        raise ValueError(f"loss_fn must be a function of (params, *args), got {loss_fn!r}. Pass the function itself.")
    check_flag("has_aux", has_aux)
    check_flag("donate", donate)
    if not isinstance(in_backward, bool | np.bool_) and not (isinstance(in_backward, str) and in_backward == "auto"):
        raise ValueError(f'in_backward must be True, False or "auto", got {in_backward!r}. Pass "auto" if in doubt.')
    mode = in_backward if isinstance(in_backward, str) else bool(in_backward)
    recipe = Recipe(loss_fn, as_transformation("tx", tx), bool(has_aux), mode, bool(donate))
    return ReviewedStep(recipe.jitted(), recipe.tx)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The checked arguments of `train_step`."""

    loss_fn: Callable[..., Any]
    tx: optax.GradientTransformationExtraArgs
    has_aux: bool
    in_backward: bool | str
    donate: bool

    def jitted(self) -> Any:
        """The step. Its attributes are this `recipe`, and in `plans` the plan of its latest trace."""
        plans: list[Plan] = []

        def train_step(params: optax.Params, state: optax.OptState, /, *args: Any, **extra: Any) -> Any:
            results, plan = self._step(params, state, args, extra)
            plans[:] = [plan]
            return results

        step: Any = jax.jit(train_step, donate_argnums=(0, 1) if self.donate else ())
        step.recipe, step.plans = self, plans
        return step

    def _step(self, params: Any, state: Any, args: Sequence[Any], extra: dict[str, Any]) -> tuple[Any, Plan]:
        leaves = Leaves.of(params)
        seed = jnp.ones((), jnp.float32)
        plain = functools.partial(self._plain, args, extra)
        if self.in_backward is False:
            return plain(params, state, None), Plan((), dict.fromkeys(leaves.arrays, reasons.SWITCHED_OFF))

        closed, shapes = jax.make_jaxpr(plain, return_shape=True)(params, state, seed)
        arguments = jax.tree.leaves((params, state, seed))
        jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
        original = closed.replace(jaxpr=jaxpr)
        if effects(jaxpr) - {"DebugEffect"}:
            program, plan = original, self._given_up(leaves, reasons.SIDE_EFFECTS)
        else:
            try:
                program, plan = self._reordered(original, params, state, arguments)
            except Exception as error:  # JAX keeps adding types and primitives, and the plain step is always right
                program, plan = original, self._given_up(leaves, reasons.not_rewritten(error))
        if self.in_backward is True and plan.stuck:
            others = f" The same holds for {quote_paths(plan.stuck[1:])}." if plan.stuck[1:] else ""
            raise ValueError(f"{plan.stuck[0]} {plan.after_backward[plan.stuck[0]]}{others}")
        return jax.tree.unflatten(jax.tree.structure(shapes), _call(program, original, arguments)), plan

    def _reordered(self, original: Any, params: Any, state: Any, arguments: list[Any]) -> tuple[Any, Plan]:
        graph, count = Graph.of(original), len(jax.tree.leaves(params))
        numbered = Leaves.of(jax.tree.unflatten(jax.tree.structure(params), range(count))).nodes
        positions = {path: unbox(numbered[path]) for path in Leaves.of(params).arrays}
        plan = rewrite(graph, positions, count, len(arguments) - 1, repeat=self.in_backward is True)
        if not plan.in_backward:
            return original, dataclasses.replace(plan, backward_passes=1)
        return jax.make_jaxpr(lambda *flat: graph.run(flat))(*arguments), plan

    def _given_up(self, leaves: Leaves, reason: str) -> Plan:
        return Plan((), dict.fromkeys(leaves.arrays, reason), stuck=tuple(leaves.arrays))

    def _plain(self, args: Sequence[Any], extra: dict[str, Any], params: Any, state: Any, seed: Any) -> Any:
        """A `seed`, which is 1, marks the backward pass in a trace as all that follows from it."""

        def loss(params: Any) -> tuple[Any, Any]:
            output = self.loss_fn(params, *args)
            value = _checked_loss(output, self.has_aux)
            return value if seed is None else value * seed.astype(value.dtype), output

        grads, output = jax.grad(loss, has_aux=True)(params)
        if seed is not None:
            grads = _named(grads)
        updates, state = self.tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, output


def _checked_loss(output: Any, has_aux: bool) -> jax.Array:
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if is_pair != has_aux:
        got, remedy = ("a pair", "Pass has_aux=True.") if is_pair else ("no pair", "Return (loss, aux).")
        raise TypeError(f"has_aux is {has_aux}, but loss_fn returns {got}. {remedy}")
    value = output[0] if has_aux else output
    if not jax.tree_util.all_leaves([value]) or jnp.ndim(value):
        raise TypeError(f"loss_fn must return one number, got {jax.tree.map(jnp.shape, value)}. Return its mean, say.")
    return jnp.asarray(value)


def _named(grads: Any) -> Any:
    leaves = Leaves.of(grads)
    named = {path: checkpoint_name(grad, GRADIENT_PREFIX + path) for path, grad in leaves.arrays.items()}
    nodes = [rebox(node, named[path]) if path in named else node for path, node in leaves.nodes.items()]
    return jax.tree.unflatten(leaves.treedef, nodes)


def _call(program: Any, original: Any, arguments: list[Any]) -> list[Any]:
    """Runs `program`, with the derivative of `original`: opening a call loses its custom derivative rule."""
    if program is original:
        return jax.core.eval_jaxpr(original.jaxpr, original.consts, *arguments)

    @jax.custom_jvp
    def call(constants: list[Any], _: list[Any], arguments: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(program.jaxpr, constants, *arguments)

    def plain(constants: list[Any], arguments: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(original.jaxpr, constants, *arguments)

    call.defjvp(lambda primals, tangents: jax.jvp(plain, primals[1:], tangents[1:]))
    return call(program.consts, original.consts, arguments)
