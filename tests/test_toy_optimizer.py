"""An optimizer that is defined in this file alone gets all that ours do. docs/contributing.md walks through it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optaxext as ox
from optaxext._protocol.descriptions import describes
from optaxext._protocol.inputs import value_at
from optaxext._protocol.rule import LeafRule, Slot, from_rule
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train


@describes(mirrors=("level",), rate="rate", metrics=lambda state: {"row_norm/steps": state.count})
class RowNormState(NamedTuple):
    count: jax.Array
    level: dict
    rate: jax.Array


class Scalars(NamedTuple):
    rate: jax.Array
    decay: float


def step(grad, param, slots, leaf, scalars):
    level = scalars.decay * slots["level"] + (1 - scalars.decay) * jnp.mean(grad.value**2, -1)
    return -scalars.rate * grad.value / jnp.sqrt(level[..., None] + 1e-30), {"level": level}


def row_norm(learning_rate, decay=0.5):
    rule = LeafRule(
        "row_norm",
        step,
        scalars=lambda count: Scalars(value_at(learning_rate, count), decay),
        state=RowNormState,
        slots=lambda leaf: {"level": Slot(axes=leaf.layout.axes[:-1])},
    )
    return from_rule(rule)


PARAMS = random_tree({"a": (8, 4), "b": (8, 4)})


def test_it_steps_by_its_formula_and_reports_its_metrics():
    gradients = [{name: jnp.full((8, 4), 3.0) for name in PARAMS}] * 2
    params, state = train(row_norm(0.25), PARAMS, gradients)
    assert_close(params, jax.tree.map(lambda leaf: leaf - 0.25 * (0.5**-0.5 + 0.75**-0.5), PARAMS), atol=1e-6)
    assert ox.metrics(state) == {"learning_rate/default": 0.25, "row_norm/steps": 2}


def test_it_is_described_and_sharded():
    mesh = jax.make_mesh((4, 2), ("x", "y"))
    params = jax.device_put(PARAMS, jax.NamedSharding(mesh, jax.P("x", "y")))
    leaf = ox.describe(row_norm(0.1), params).leaves["a"]
    assert (leaf.state_bytes, leaf.state_bytes_per_device) == (32, 8)
    assert ox.state_shardings(row_norm(0.1), params).level["a"].spec == jax.P("x")


def test_it_loads_from_a_config(tmp_path):
    ox.config.register("row_norm", row_norm)
    (tmp_path / "run.yaml").write_text("optimizer: {name: row_norm, decay: 0.9}\nlearning_rate: 1e-2\nfuse: true\n")
    tx, gradients = ox.config.build(ox.config.load(tmp_path / "run.yaml")), gradients_like(PARAMS, 2)
    assert_close(train(tx, PARAMS, gradients)[0], train(row_norm(1e-2, 0.9), PARAMS, gradients)[0])


def test_it_resumes_from_a_checkpoint_inside_new_wrappers(tmp_path):
    gradients = gradients_like(PARAMS, 4)
    params, state = train(row_norm(0.1), PARAMS, gradients[:2])
    wrapped = ox.skip_spikes(ox.fuse(row_norm(0.1)))
    with ox.checkpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(2, state, force=True)
        restored = checkpointer.restore(wrapped.init(PARAMS))
    assert_equal(ox.metrics(restored)["row_norm/steps"], np.int32(2))
    assert_close(train(wrapped, params, gradients[2:], restored)[0], train(row_norm(0.1), PARAMS, gradients)[0])
