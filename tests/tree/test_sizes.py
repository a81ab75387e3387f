import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optaxext._tree.sizes import as_bytes, size_text


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("24GiB", 25_769_803_776),
        (" 24 gib ", 25_769_803_776),
        ("24GB", 24_000_000_000),
        ("1.5Mi", 1_572_864),
        (".5k", 500),
        ("1e3 B", 1000),
        ("2TiB", 2_199_023_255_552),
        ("4096", 4096),
        (2**62 + 1, 2**62 + 1),
        (2e9, 2_000_000_000),
        (np.int64(7), 7),
        (np.array(7.0), 7),
    ],
)
def test_a_size_is_a_number_of_bytes_or_a_text(value, size):
    assert as_bytes("limit", value) == size


@pytest.mark.parametrize(
    "value", ["", "GiB", "1,5GiB", "-1GiB", "1 GiB free", "90%", "1iB", 0, 0.9, math.inf, math.nan, True, None, [1]]
)
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(ValueError, match=r'limit must be a size.*"24GiB"'):
        as_bytes("limit", value)


def test_an_integer_too_large_for_a_float_is_refused():
    with pytest.raises(ValueError, match="limit must be a size"):
        as_bytes("limit", 10**400)


def test_zero_is_a_size_where_the_caller_allows_it():
    assert as_bytes("min_bytes", "0KiB", least=0) == 0


def test_a_traced_size_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"static_args=\('limit',\)"):
        jax.eval_shape(lambda size: as_bytes("limit", size), jnp.ones(()))


@given(st.integers(1024, 2**49))
def test_a_size_that_a_message_prints_can_be_passed_back(size):
    assert as_bytes("limit", size_text(size)) == pytest.approx(size, rel=0.005)
