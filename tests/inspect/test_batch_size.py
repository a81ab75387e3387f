import math
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox

ROW_BYTES = 1024


def rows(n, sharding=None):
    return (jax.ShapeDtypeStruct((n, ROW_BYTES // 4), jnp.float32, sharding=sharding),)


class KnownNeed:
    """Stands in for a jitted step whose compiled memory is `need(n)`."""

    def __init__(self, need):
        self.need, self.compiles = need, 0

    def __call__(self, n):
        raise AssertionError("the step ran")

    def lower(self, n):
        self.compiles += 1
        use = types.SimpleNamespace(
            generated_code_size_in_bytes=0,
            host_argument_size_in_bytes=0,
            host_output_size_in_bytes=0,
            host_alias_size_in_bytes=0,
            host_temp_size_in_bytes=0,
            argument_size_in_bytes=0,
            output_size_in_bytes=0,
            alias_size_in_bytes=0,
            temp_size_in_bytes=self.need(n),
        )
        return types.SimpleNamespace(compile=lambda: types.SimpleNamespace(memory_analysis=lambda: use))


@pytest.mark.parametrize(("memory", "size"), [(111, 90), (110, 100), (80, 100), (79, 110), (0, 110), (math.inf, 90)])
def test_the_size_moves_by_a_tenth_outside_the_band(memory, size):
    assert ox.BatchSizer(100, memory_threshold=100).adjust(memory=memory) == size


def test_the_larger_pressure_decides():
    sizer = ox.BatchSizer(100, memory_threshold=10, bandwidth_threshold=4)
    assert sizer.adjust(memory=np.float32(1), bandwidth=jnp.asarray(6)) == 90
    assert sizer.utilization() == {
        "current_size": 90,
        "base_size": 100,
        "memory_threshold": 10,
        "bandwidth_threshold": 4,
        "pressure": 1.5,
    }
    assert ox.BatchSizer(100, memory_threshold=10).adjust(memory=1, bandwidth=1e9) == 110


def test_a_small_size_still_moves_and_stops_at_its_bounds():
    sizer = ox.BatchSizer(1, memory_threshold=1)
    assert [sizer.adjust(memory=0) for _ in range(4)] == [2, 3, 4, 4]
    assert [sizer.adjust(memory=2) for _ in range(4)] == [3, 2, 1, 1]


@given(st.integers(1, 16), st.integers(1, 200), st.lists(st.sampled_from([0.0, 1.0, 2.0]), min_size=20, max_size=60))
def test_sizes_are_multiples_within_bounds_and_move_by_about_a_tenth(multiple, units, pressures):
    sizer = ox.BatchSizer(multiple * units, memory_threshold=1.0, multiple_of=multiple)
    for pressure in pressures:
        old, new = sizer.size, sizer.adjust(memory=pressure)
        assert new % multiple == 0
        assert multiple <= new <= 4 * multiple * units
        if new not in (multiple, 4 * multiple * units):
            assert abs(new - old - (1 - pressure) * max(old / 10, multiple)) <= multiple / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base": 0}, "base must be"),
        ({"base": 2.5}, "base must be"),
        ({"base": 4, "multiple_of": 8}, "base must be at least multiple_of"),
        ({"multiple_of": 0}, "multiple_of must be"),
        ({"memory_threshold": 0}, "memory_threshold must"),
        ({"memory_threshold": "8 gigs"}, "memory_threshold must"),
        ({"bandwidth_threshold": -1}, "bandwidth_threshold must"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        ox.BatchSizer(**{"base": 8, "memory_threshold": 1} | settings)


def test_a_bad_reading_is_refused_and_changes_nothing():
    sizer = ox.BatchSizer(8, memory_threshold=1)
    for reading, message in [(None, "memory_analysis"), (math.nan, "memory must"), (-1, "memory must")]:
        with pytest.raises(ValueError, match=message):
            sizer.adjust(memory=reading)
    with pytest.raises(ValueError, match="outside jit"):
        jax.eval_shape(sizer.adjust, 1.0)
    assert (sizer.size, sizer.utilization()["pressure"]) == (8, 0)


@pytest.mark.parametrize("wrap", [lambda function: function, nnx.jit, eqx.filter_jit], ids=["plain", "nnx", "equinox"])
def test_arguments_and_results_both_count(wrap):
    assert ox.largest_batch(wrap(lambda x: -x), lambda n: (np.ones((n, 256), np.float32),), 21 * ROW_BYTES) == 10


def test_a_donated_buffer_counts_once():
    assert ox.largest_batch(jax.jit(lambda x: -x, donate_argnums=0), rows, 21 * ROW_BYTES) == 21


def test_temporaries_count_and_nothing_runs():
    ran = []

    def step(x):
        jax.debug.callback(lambda: ran.append(True))
        return jnp.sum(jnp.sort(x @ x.T))

    # A terabyte, nearly all of it for n x n arrays of four bytes an entry.
    assert 2**17 < ox.largest_batch(step, rows, 2**40) < 2**19
    jax.effects_barrier()
    assert not ran


def test_a_split_batch_counts_by_device():
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("data",)), jax.P("data"))
    assert ox.largest_batch(lambda x: -x, lambda n: rows(n, sharding), 21 * ROW_BYTES, multiple_of=8) == 80


@given(st.integers(1, 10**6), st.sampled_from([0.5, 1, 2, 3]), st.integers(0, 10**9), st.sampled_from([1, 128]))
def test_the_search_is_exact_for_curved_and_padded_needs(answer, power, fixed, padding):
    step = KnownNeed(lambda n: fixed + 1000 * (math.ceil(n / padding) * padding) ** power)
    assert ox.largest_batch(step, lambda n: (n,), step.need(answer)) == math.ceil(answer / padding) * padding
    assert step.compiles <= 60


def test_a_linear_need_takes_few_compiles():
    step = KnownNeed(lambda n: 10**6 + 1000 * n)
    assert ox.largest_batch(step, lambda n: (n,), 4_000_500) == 3000
    assert step.compiles <= 6


def test_a_program_that_the_compiler_refuses_for_its_size_does_not_fit():
    def need(n):
        if n > 300:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
        return n

    assert ox.largest_batch(KnownNeed(need), lambda n: (n,), 10**6) == 300


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((jnp.negative, rows, 100), "Even a batch of 1 needs 2,048 bytes"),
        ((jnp.negative, lambda n: rows(4), 2**20), "whatever the batch size"),
        ((jnp.negative, rows(4), 2**20), "make_args must be a function"),
        ((jnp.negative, rows, "much"), "memory_limit must be a size"),
        ((jnp.negative, rows, math.inf), "memory_limit must be a size"),
    ],
)
def test_largest_batch_says_why_there_is_no_answer(arguments, message):
    with pytest.raises(ValueError, match=message):
        ox.largest_batch(*arguments)


def test_a_base_that_is_no_multiple_is_rounded_down():
    sizer = ox.BatchSizer(101, memory_threshold=1.0, multiple_of=8)
    assert sizer.size == 96
    assert [sizer.adjust(0.0) for _ in range(30)][-1] == 400
