"""Leaves that store full-size temporaries step a few at a time. XLA:CPU would start them all, and hold them all."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._math.hints import ordered_after
from optaxext._math.reads import scale
from optaxext._tree.checks import is_traced

_AT_ONCE = 2
_is_paced = jax.make_user_context(True)


@dataclasses.dataclass
class Pacer:
    """Makes each leaf wait for an earlier one, by a factor of 1 that seems to depend on that one's result."""

    results: list[jax.Array] = dataclasses.field(default_factory=list)  # a small one of each leaf so far

    def factors(self, grad: jax.Array) -> tuple[jax.Array, ...]:
        """The factor for the next leaf's gradient, or none where leaves are not paced."""
        if not (_is_paced.value and is_traced(grad)):
            return ()
        earlier = self.results[-_AT_ONCE : 1 - _AT_ONCE]
        on_cpu = [lax.platform_dependent(own, cpu=lambda same: same, default=jnp.zeros_like) for own in earlier]
        return (ordered_after(jnp.ones((), float), on_cpu),)

    def held_back(self, grad: jax.Array, param: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        """Multiplies the gradient and the parameter by that factor."""
        for one in self.factors(grad):
            grad, param = scale(grad, one), None if param is None else scale(param, one)
        return grad, param


def unpaced() -> Any:
    """A context for a trace in which no leaf may depend on another."""
    return _is_paced(False)
