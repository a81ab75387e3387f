"""Optimizer state that waits in host memory between steps.

Left alone, XLA fetches every array at the start of the step, which saves nothing. So the traced update is replayed one
result at a time, and each fetch is made to wait until an earlier result has gone back to the host.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import optax
from jax.extend.core import Literal

from optaxext._math.hints import held_until
from optaxext._protocol.briefing import Briefed
from optaxext._protocol.wrapping import as_transformation
from optaxext._tree.checks import is_traced, static_count
from optaxext._tree.memory import is_on_host, on_device

# So many results may be on their way back while the next arrays are fetched.
_IN_FLIGHT = 2


def offload(inner: optax.GradientTransformation, *, min_bytes: int = 2**20) -> optax.GradientTransformationExtraArgs:
    """Keeps the large arrays of `inner`'s state in pinned host memory. Results and the state's structure stay the same.

    Each step copies them to the device and back, a few at a time, so this trades time for device memory. Call `init`
    under `jax.jit`, or the whole state is made on the device first.

    ```python
    import optax, optaxext as ox

    tx = ox.offload(optax.adamw(1e-3))
    ```

    Args:
        inner: Any transformation.
        min_bytes: Smaller arrays stay on the device, as scalars always do.
    """
    inner = as_transformation("inner", inner)
    least = static_count("min_bytes", min_bytes, 0, 2**62, hint="Pass a number of bytes.")

    def stored(node: Any) -> Any:
        if isinstance(node, Briefed):
            return node.holding(to_host(node.state))
        is_large = isinstance(node, jax.Array) and node.ndim and node.size * node.dtype.itemsize >= least
        return jax.device_put(node, jax.memory.Space.Host) if is_large else node

    def to_host(state: Any) -> Any:
        return jax.tree.map(stored, state, is_leaf=lambda node: isinstance(node, Briefed))

    def update(updates: optax.Updates, state: Any, params: optax.Params = None, **extra: Any) -> tuple[Any, Any]:
        leaves, treedef = jax.tree.flatten(state)
        away = {place: leaf for place, leaf in enumerate(leaves) if is_on_host(leaf)}

        def step(away: dict[int, jax.Array]) -> tuple[Any, Any]:
            here = jax.tree.unflatten(treedef, [on_device(away.get(place, leaf)) for place, leaf in enumerate(leaves)])
            steps, new = inner.update(updates, here, params, **extra)
            return steps, to_host(new)

        if not any(map(is_traced, away.values())):
            return step(away)
        closed, shapes = jax.make_jaxpr(step, return_shape=True)(away)
        return jax.tree.unflatten(jax.tree.structure(shapes), _in_turn(closed, list(away.values())))

    return optax.GradientTransformationExtraArgs(lambda params: to_host(inner.init(params)), update)


def _in_turn(closed: Any, arguments: Sequence[jax.Array]) -> list[Any]:
    """The results of a program whose arguments are all on the host. The updates come first among them."""
    jaxpr, equations = closed.jaxpr, closed.jaxpr.eqns
    values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    unfetched = dict(zip(jaxpr.invars, arguments, strict=True))
    makers = {var: place for place, equation in enumerate(equations) for var in equation.outvars}
    sends = {makers[var] for var in makers if getattr(var.aval, "memory_space", None) == jax.memory.Space.Host}
    left = set(range(len(equations)))
    sent: list[jax.Array] = []

    def read(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return atom.val
        if atom not in values:
            values[atom] = held_until(unfetched[atom], sent[-2 * _IN_FLIGHT : -_IN_FLIGHT])
        return values[atom]

    def missing(atoms: Sequence[Any]) -> set[int]:
        return {makers[atom] for atom in atoms if not isinstance(atom, Literal) and atom in makers} & left

    def run(places: Collection[int]) -> None:
        for equation in (equations[place] for place in sorted(places)):
            inputs = list(dict.fromkeys(atom for atom in equation.invars if not isinstance(atom, Literal)))
            alone = jaxpr.replace(constvars=[], invars=inputs, outvars=equation.outvars, eqns=[equation])
            values.update(zip(equation.outvars, jax.core.eval_jaxpr(alone, [], *map(read, inputs)), strict=True))
        left.difference_update(places)

    for result in jaxpr.outvars:
        needed = newest = missing([result])
        while newest := missing([atom for place in newest for atom in equations[place].invars]) - needed:
            needed = needed | newest
        run(needed)
        ready = sorted(place for place in sends & left if not missing(equations[place].invars))
        run(ready)
        sent += [values[var] for place in ready for var in equations[place].outvars]
    run(set(left))
    return list(map(read, jaxpr.outvars))
