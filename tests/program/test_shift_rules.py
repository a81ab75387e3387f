"""Each shift rule's promise: moving the operands' entries, and then running the rest, gives what the op gives."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax

from optaxext._program.shift_rules import ABSENT, SHIFTS
from tests.program.examples import SIDE, floats
from tests.program.test_axis_rules import assert_same, uses_of

pytestmark = pytest.mark.lenient

WINDOW = (4, 3)


def scattered(function):
    def example(x, starts, mode):
        numbers = lax.ScatterDimensionNumbers((0, 1), (), (1, 0))
        return function(x, starts, 2 * x[: WINDOW[0], 1 : 1 + WINDOW[1]], numbers, mode=mode)

    return example


# Each takes a matrix, two starts that may lie outside it, and a mode for such starts.
EXAMPLES = {
    "concatenate": lambda x, *_: jnp.concatenate([x[:, :1], 2 * x, x[:, 2:]], 1),
    "dynamic_slice": lambda x, starts, _: lax.dynamic_slice(x, starts, WINDOW, allow_negative_indices=False),
    "dynamic_update_slice": lambda x, starts, _: lax.dynamic_update_slice(
        x, 2 * x[: WINDOW[0], : WINDOW[1]], starts, allow_negative_indices=False
    ),
    "gather": lambda x, starts, mode: lax.gather(
        x, starts, lax.GatherDimensionNumbers((0, 1), (), (1, 0)), WINDOW, mode=mode, fill_value=7.0
    ),
    "pad": lambda x, *_: lax.pad(x, 0.5, [(2, -1, 0), (-1, 3, 2)]),
    "rev": lambda x, *_: lax.rev(x, (0, 1)),
    "scatter": scattered(lax.scatter),
    "scatter-add": scattered(lax.scatter_add),
    "scatter-max": scattered(lax.scatter_max),
    "scatter-min": scattered(lax.scatter_min),
    "scatter-mul": scattered(lax.scatter_mul),
    "scatter-sub": scattered(lax.scatter_sub),
    "slice": lambda x, *_: lax.slice(x, (1, 0), (SIDE, 5), (1, 2)),
}


def taken(array, positions, axis):
    """An absent entry is NaN, which shows if the rest lets it through."""
    absent = np.expand_dims(positions == ABSENT, 1 - axis)
    return jnp.asarray(np.where(absent, np.nan, np.take(np.asarray(array), positions, axis)))


def test_every_rule_has_an_example():
    assert EXAMPLES.keys() == SHIFTS.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_moves_and_the_rest_equal_the_whole(name):
    rule = SHIFTS[name]

    @settings(max_examples=1 if rule.is_static else 6, phases=[Phase.generate])
    @given(st.lists(st.integers(-1, 4), min_size=2, max_size=2), st.sampled_from(["clip", "fill"]))
    def check(starts, mode):
        arguments = floats(np.random.default_rng(0), (SIDE, SIDE)), np.array(starts, np.int32)
        *_, (op, operands) = uses_of(name, lambda *both: EXAMPLES[name](*both, mode), *arguments)
        shifts = list(rule.shifts(op))
        assert len(shifts) == (1 if name == "concatenate" else 2)
        for shift in shifts:
            positions, moved = rule.positions(op, shift, operands), list(operands)
            for place, own in positions.items():
                moved[place] = taken(operands[place], np.asarray(own), shift[place])
            assert_same(rule.rest(op, shift, moved, positions), op.run(operands)[0])

    check()


@given(st.lists(st.integers(-1, SIDE), min_size=3, max_size=3), st.sampled_from(["clip", "fill"]), st.integers(0, 1))
@settings(max_examples=10)
def test_rows_at_listed_positions_are_a_move(rows, mode, axis):
    def take(x, rows):
        place = jnp.asarray(x).at[(slice(None),) * axis + (rows,)]
        return place.get(mode=mode, fill_value=7.0, wrap_negative_indices=False)

    arguments = floats(np.random.default_rng(0), (SIDE, SIDE)), np.array([rows], np.int32)
    ((op, (table, indices)),), rule = uses_of("gather", take, *arguments), SHIFTS["gather"]
    (shift,) = rule.shifts(op)
    positions = rule.positions(op, shift, [table, indices])
    assert_same(rule.rest(op, shift, [taken(table, positions[0], axis), indices], positions), take(*arguments))
