import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from flax.core import freeze

from optaxext._tree.paths import Leaves
from tests.helpers import assert_equal

KERNEL = jnp.ones((2, 3))


class EquinoxLayer(eqx.Module):
    kernel: jax.Array


class EquinoxModel(eqx.Module):
    layers: list


def nnx_state():
    model = nnx.Module()
    model.layers = nnx.List([nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0))])
    return nnx.state(model, nnx.Param)


CONTAINERS = {
    "dict": lambda: {"layers": [{"kernel": KERNEL}]},
    "frozen": lambda: freeze({"layers": {"0": {"kernel": KERNEL}}}),
    "partitioned": lambda: {"layers": ({"kernel": nn.Partitioned(KERNEL, ("x", None))},)},
    "nnx": nnx_state,
    "nnx bare": lambda: nnx.to_pure_dict(nnx_state()),
    "equinox": lambda: EquinoxModel([EquinoxLayer(KERNEL)]),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_parameter_has_one_path_in_every_container(name):
    tree = CONTAINERS[name]()
    leaves = Leaves.of(tree)
    assert {path: leaf.shape for path, leaf in leaves.arrays.items()} == {"layers/0/kernel": (2, 3)}
    rebuilt = leaves.updates({"layers/0/kernel": 2 * KERNEL})
    assert jax.tree.structure(rebuilt) == jax.tree.structure(tree)
    assert_equal(rebuilt, 2 * KERNEL)


def test_only_inexact_leaves_are_trainable():
    tree = {"w": KERNEL, "z": 1j, "ids": jnp.arange(2), "flag": True, "none": None, "key": jax.random.key(0)}
    leaves = Leaves.of(tree)
    assert set(leaves.arrays) == {"w", "z"}
    assert leaves.only({"z": 5}) == {**dict.fromkeys(tree), "z": 5}


def test_a_slash_in_a_key_does_not_merge_two_leaves():
    assert Leaves.of({"a/b": 1, "a": {"b": 2}, "c/d": 3}).nodes == {"a%2Fb": 1, "a/b": 2, "c/d": 3}
