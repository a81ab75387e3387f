"""What an accumulation rule is, and what it is shown."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from optaxext._base.dtypes import as_float
from optaxext._core.angles import inner_products, turn_degrees


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """One micro-batch, before it joins the window. A rule pays only for the sums that it asks for.

    Attributes:
        k: Its place in the window, from 1.
        steps: How many windows have closed.
        weight: Its weight.
        earlier_weight: The total weight of the micro-batches before it in the window.
        grads: Its gradients, by path.
        earlier_mean: Their weighted mean over those micro-batches. Not meaningful while `earlier_weight` is 0.
    """

    k: jax.Array
    steps: jax.Array
    weight: jax.Array
    earlier_weight: jax.Array
    grads: Mapping[str, jax.Array]
    earlier_mean: Mapping[str, jax.Array]

    def products(self, path: str | None = None) -> jax.Array:
        """|earlier_mean|^2, earlier_mean . grads and |grads|^2, for one leaf or for the whole tree."""
        paths = self.grads if path is None else [path]
        sums = [inner_products(self.earlier_mean[each], self.grads[each]) for each in paths]
        old, cross, new = jnp.sum(jnp.stack(sums), 0) if sums else as_float([0, 0, 0])
        is_first = self.earlier_weight == 0
        return jnp.stack([jnp.where(is_first, 0, old), jnp.where(is_first, 0, cross), new])

    def angle(self, path: str | None = None) -> jax.Array:
        """The degrees through which this micro-batch turns the window's sum, for one leaf or for the whole tree."""
        ratio = self.weight / jnp.where(self.earlier_weight > 0, self.earlier_weight, 1)
        return turn_degrees(self.products(path), ratio)


class Rule(Protocol):
    """Decides when `accumulate` closes a window. Any object with these two pure methods is a rule.

    Two more are optional: `close(state) -> state` runs whenever a window closes, for whatever reason, and
    `metrics(state) -> {name: scalar}` is reported under "accumulate/".

    ```python
    import optax, optaxext as ox

    class EnoughTokens:
        def init(self):
            return ()

        def observe(self, state, batch):
            return batch.earlier_weight + batch.weight >= 100_000, state

    tx = ox.accumulate(optax.adam(1e-3), EnoughTokens())
    ```
    """

    def init(self) -> Any:
        """The rule's first state: a small tree of arrays."""

    def observe(self, state: Any, batch: MicroBatch) -> tuple[Any, Any]:
        """Whether to close the window after `batch`, and the new state. Both are dropped if the micro-batch is."""
