"""Optimizer state that waits in host memory between steps."""

from typing import Any

import jax
import optax

from optaxext._protocol.briefing import Briefed
from optaxext._protocol.wrapping import as_transformation
from optaxext._tree.checks import static_count
from optaxext._tree.memory import on_device


def offload(inner: optax.GradientTransformation, *, min_bytes: int = 2**20) -> optax.GradientTransformationExtraArgs:
    """Keeps the large arrays of `inner`'s state in pinned host memory. Results and the state's structure stay the same.

    Each step copies them to the device and back, so this trades time for device memory. Call `init` under `jax.jit`,
    or the whole state is made on the device first.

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
        updates, state = inner.update(updates, jax.tree.map(on_device, state), params, **extra)
        return updates, to_host(state)

    return optax.GradientTransformationExtraArgs(lambda params: to_host(inner.init(params)), update)
