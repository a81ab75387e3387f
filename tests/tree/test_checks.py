import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optaxext._tree.checks import check_count, check_range, float_dtype, static_count


@pytest.mark.parametrize(
    "value",
    [np.nan, np.inf, -1, pytest.param(10**400, id="huge"), "1", None, True, 1j, [1], np.ones(2), jnp.array(-1.0)],
)
@pytest.mark.parametrize("check", [check_count, lambda name, value: check_range(name, value, 0)])
def test_what_is_no_number_in_range_is_refused_by_name(check, value):
    with pytest.raises(ValueError, match=r"^size must"):
        check("size", value)


@pytest.mark.parametrize("value", [16, 1.6e1, np.int64(16), np.float32(16), jnp.array(16), jnp.bfloat16(16)])
def test_a_whole_number_counts_in_any_type(value):
    count = static_count("size", value)
    assert (count, type(count)) == (16, int)


@pytest.mark.parametrize(("ends", "refused"), [("[)", 1), ("(]", 0)])
def test_ends_are_open_or_closed_as_asked(ends, refused):
    check_range("share", 1 - refused, 0, 1, ends=ends)
    with pytest.raises(ValueError, match=f"got {refused}"):
        check_range("share", refused, 0, 1, ends=ends)


def test_traced_values_pass_unless_they_shape_the_state():
    jax.eval_shape(lambda value: (check_count("size", value), check_range("size", value, 0)), -1)
    with pytest.raises(ValueError, match="static_args"):
        jax.eval_shape(lambda value: static_count("size", value), 4)


def test_a_dtype_may_be_named():
    assert float_dtype("dtype", "bfloat16") == float_dtype("dtype", jnp.bfloat16) == jnp.bfloat16
