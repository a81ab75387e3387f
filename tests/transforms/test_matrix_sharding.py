"""On a mesh, NorMuon's products are shared between the devices, and nothing else changes."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from tests.helpers import assert_close, random_tree

pytestmark = pytest.mark.slow

each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def placed(array, spec, kind=AxisType.Auto):
    return jax.device_put(array, NamedSharding(jax.make_mesh((4, 2), ("data", "model"), (kind, kind)), spec))


def first_step(grad):
    tx = ox.normuon(1.0, matrices="**")
    return tx.update({"w": grad}, tx.init({"w": grad}))


@each_kind
@pytest.mark.parametrize(
    ("shape", "spec"), [((16, 48), P("data", "model")), ((20, 6), P()), ((2, 16, 16), P(None, "data"))]
)
def test_split_products_give_one_devices_step_and_leave_the_shardings_alone(kind, shape, spec):
    grad, tx = random_tree(shape), ox.normuon(1.0, matrices="**")
    grads = {"w": placed(grad, spec, kind)}
    state = jax.jit(tx.init, out_shardings=ox.state_shardings(tx, grads))(grads)
    found = jax.jit(tx.update)(grads, state)
    assert_close(found, jax.jit(first_step)(grad), rtol=1e-3, atol=1e-4)
    for new, old in zip(jax.tree.leaves(found), jax.tree.leaves((grads, state)), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, new.ndim)


def test_a_whole_stack_communicates_no_more_for_more_rounds():
    def collectives(iterations):
        tx, grads = (
            ox.normuon(1.0, matrices="**", iterations=iterations),
            {"w": placed(jnp.ones((8, 16, 48)), P(None, "data"))},
        )
        return re.findall(r" (all-[a-z-]+)\(", jax.jit(tx.update).lower(grads, tx.init(grads)).compile().as_text())

    assert sorted(collectives(1)) == sorted(collectives(5)) != []


def test_split_products_can_be_mapped_and_differentiated():
    def slope(grad):
        return jax.grad(lambda grad: jnp.sum(jnp.sin(first_step(grad)[0]["w"])))(grad)

    grads, mapped = random_tree((3, 8, 8)), jax.jit(jax.vmap(slope))
    assert_close(mapped(placed(grads, P(None, "data"))), mapped(grads), rtol=1e-2, atol=1e-3)
