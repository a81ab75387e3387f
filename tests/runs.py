"""Whole runs as one compiled scan, which also proves that the state keeps its signature."""

import jax
import jax.numpy as jnp

from tests.helpers import apply


def runner(tx):
    """A jitted function from parameters and gradients, with steps along axis 0, to the final parameters and state."""

    @jax.jit
    def scan(params, state, gradients):
        def step(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (apply(carry[0], updates), state), None

        return jax.lax.scan(step, (params, state), gradients)[0]

    def run(params, gradients, state=None):
        params = jax.tree.map(jnp.asarray, params)
        return scan(params, tx.init(params) if state is None else state, gradients)

    return run


def compiled_step(tx, params):
    """One donating step on abstract `params`."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return apply(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1)).lower(params, jax.eval_shape(tx.init, params), params).compile()


def temporary_bytes(tx, params):
    """What the compiler sets aside for that step."""
    return compiled_step(tx, params).memory_analysis().temp_size_in_bytes
