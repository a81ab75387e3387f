"""What makes public models large goes by tiles, and gives the values and gradients of plain JAX."""

import jax
import optax
import pytest

import optaxext as ox
from tests.step.public_models import PROGRAMS
from tests.step.random_programs import relative_error
from tests.step.tools import weights

pytestmark = pytest.mark.slow

# Its reshape mixes the queries with the keys, so it goes only by heads.
WHOLE_FOR_EACH_HEAD = "relative_shift"
SHARES = {"ctc": 1 / 2}  # Optax also makes its labels one-hot over the vocabulary


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != WHOLE_FOR_EACH_HEAD])
def test_a_step_fits_in_less_than_its_largest_array_takes(name):
    """The limit is for the weights, their gradients and the optimizer's copy, and a share of that array."""
    loss, shapes, largest = PROGRAMS[name]
    params, tx = weights(shapes), optax.trace(0.0)
    expected = jax.jit(jax.value_and_grad(loss))(params)
    limit = 3 * sum(leaf.nbytes for leaf in params.values()) + int(4 * largest * SHARES.get(name, 1 / 3))
    _, state, value = ox.train_step(loss, tx, memory_limit=limit)(params, tx.init(params))
    assert relative_error((value, state.trace), expected) < 2e-5


def test_the_relative_shift_goes_by_heads_and_is_named():
    loss, shapes, largest = PROGRAMS[WHOLE_FOR_EACH_HEAD]
    params = weights(shapes)
    with pytest.warns(ox.SetupWarning, match=r'needed whole by "reshape" at .*public_models.py:\d+'):
        compiled = jax.jit(jax.value_and_grad(ox.tile(loss, largest // 16))).lower(params).compile()
    assert relative_error(compiled(params), jax.jit(jax.value_and_grad(loss))(params)) < 2e-5
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * largest
