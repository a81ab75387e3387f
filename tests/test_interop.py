"""The expected values are PyTorch's and Hugging Face's own, from tests/data/record_torch_states.py."""

import copy
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optaxext as ox
from tests.helpers import assert_equal, train

RECORDED = json.loads((Path(__file__).parent / "data" / "torch_states.json").read_text())
RANDOM_SHAPES = json.loads((Path(__file__).parent / "data" / "torch_states_of_random_shapes.json").read_text())
PATHS = RECORDED["paths"]
TO_FLAX = {"linear": (1, 0), "square": (1, 0), "conv": (2, 3, 1, 0)}


def arrays(lists, orders=None):
    return {
        name: jnp.asarray(np.float32(own).transpose((orders or {}).get(name, range(np.ndim(own)))))
        for name, own in lists.items()
    }


def recipe(name, **more):
    run = copy.deepcopy(RECORDED["runs"][name])
    return run, getattr(ox.presets, run["preset"])(**run["options"], **more)


def distance_from_pytorch(run, tx, state, orders=None, recorded=RECORDED):
    """The worst leaf's error at the end, as a share of how far PyTorch moved it."""
    start, final = arrays(run["params"], orders), arrays(run["final"], orders)
    ours, _ = train(tx, start, [arrays(own, orders) for own in recorded["later_gradients"]], state)
    return max(np.abs(ours[name] - final[name]).max() / np.abs(final[name] - start[name]).max() for name in start)


@pytest.mark.parametrize("name", RECORDED["runs"])
def test_the_continued_run_follows_pytorch_and_a_fresh_state_does_not(name):
    run, tx = recipe(name)
    like = tx.init(arrays(run["params"]))
    assert distance_from_pytorch(run, tx, ox.interop.from_torch(run["state_dict"], PATHS, like, transpose=[])) < 2e-4
    assert distance_from_pytorch(run, tx, like) > 0.1
    assert "torch" not in sys.modules


@pytest.mark.parametrize("name", ["transformers_momentum", "torch"])
def test_kernels_in_flax_layout_follow_pytorch(name):
    run, tx = recipe(name, axes={"conv": ox.Axes(rows=0, cols=1)})
    state = ox.interop.from_torch(run["state_dict"], PATHS, tx.init(arrays(run["params"], TO_FLAX)), transpose=TO_FLAX)
    assert distance_from_pytorch(run, tx, state, TO_FLAX) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("name", ["transformers_momentum", "torch"])
def test_shapes_with_equal_axes_and_axes_of_1_follow_pytorch_in_any_order(name, seed):
    run, rng = RANDOM_SHAPES["runs"][name], np.random.default_rng(seed or 0)
    arrange = np.arange if seed is None else rng.permutation
    orders = {path: arrange(np.ndim(own)).tolist() for path, own in run["params"].items()}
    factored = {path: sorted(np.argsort(order)[-2:].tolist()) for path, order in orders.items()}
    axes = {path: ox.Axes(rows=rows, cols=cols) for path, (rows, cols) in factored.items()}
    tx = getattr(ox.presets, run["preset"])(**run["options"], **({} if seed is None else {"axes": axes}))
    like = tx.init(arrays(run["params"], orders))
    given_axes = None if seed is None else axes
    state = ox.interop.from_torch(run["state_dict"], RANDOM_SHAPES["paths"], like, transpose=orders, axes=given_axes)
    assert distance_from_pytorch(run, tx, state, orders, RANDOM_SHAPES) < 2e-4


def test_a_square_kernel_needs_transpose_to_be_stated():
    state_dict, like = one_matrix([1, 2], [3, 4]), ox.presets.transformers().init({"kernel": jnp.ones((2, 2))})
    with pytest.raises(ValueError, match=r'Pass transpose=\["kernel", ...\].*transpose=\[\]'):
        ox.interop.from_torch(state_dict, ["kernel"], like)
    for transpose, rows in (([], [1, 2]), (["kernel"], [3, 4])):
        state = ox.interop.from_torch(state_dict, ["kernel"], like, transpose=transpose)
        assert state.moments.rows["kernel"].tolist() == rows


def test_a_kernel_whose_equal_axes_would_hide_missing_axes_needs_them_stated():
    state_dict, order = one_matrix(np.ones((3, 3, 3)), np.ones((3, 3, 3))), {"conv": (2, 3, 1, 0)}
    like = ox.presets.transformers().init({"conv": jnp.ones((3, 3, 3, 3))})
    for axes in (None, ox.Axes(), ox.Axes(rows=2, cols=3)):
        with pytest.raises(ValueError, match=r'"conv": Axes\(rows=0, cols=1\)'):
            ox.interop.from_torch(state_dict, ["conv"], like, transpose=order, axes=axes)
    ox.interop.from_torch(state_dict, ["conv"], like, transpose=order, axes={"conv": ox.Axes(rows=0, cols=1)})
    ox.interop.from_torch(state_dict, ["conv"], like, transpose="conv")


def test_a_selector_swaps_the_last_two_axes_through_groups_and_wrappers():
    orders = {"linear": (1, 0), "square": (1, 0), "conv": (0, 1, 3, 2)}
    run, inner = recipe("transformers_momentum")
    groups = {"vectors": ox.Group(inner, ["bias", "scale"]), "rest": ox.Group(ox.fuse(inner))}
    tx = ox.accumulate(ox.partition(groups), 1)
    like = tx.init(arrays(run["params"], orders))
    state = ox.interop.from_torch(run["state_dict"], PATHS, like, transpose=["linear", "sq*", "conv", "bias"])
    assert distance_from_pytorch(run, tx, state, orders) < 2e-4
    assert state.inner.inner.groups["rest"].count == 7


def one_matrix(rows, cols, step=9, copies=1):
    state = {"step": step, "exp_avg_sq_row": np.float32(rows), "exp_avg_sq_col": np.float32(cols)}
    return {"state": dict.fromkeys(range(copies), state), "param_groups": [{"params": list(range(copies))}]}


@given(st.permutations(range(3)))
def test_factors_are_the_means_of_the_permuted_squares(order):
    squares = np.random.default_rng(0).random((2, 3, 4), np.float32)
    ours, (first, second) = squares.transpose(order), sorted([order.index(1), order.index(2)])
    like = ox.adafactor(axes=ox.Axes(rows=first, cols=second)).init({"w": ours})
    state_dict = one_matrix(squares.mean(-1), squares.mean(-2))
    moments = ox.interop.from_torch(state_dict, ["w"], like, transpose={"w": order}).moments
    np.testing.assert_allclose(moments.rows["w"], ours.mean(second), rtol=1e-6)
    np.testing.assert_allclose(moments.cols["w"], ours.mean(first), rtol=1e-6)


def test_an_attention_kernel_may_be_split_into_heads():
    like = ox.presets.transformers(axes=ox.Axes(rows=0, cols=(1, 2))).init({"q": jnp.ones((2, 2, 3))})
    moments = ox.interop.from_torch(one_matrix(range(6), [7, 8]), ["q"], like, transpose="q").moments
    assert_equal([moments.rows["q"], moments.cols["q"]], [np.array([7, 8]), np.arange(6).reshape(2, 3)])


def test_stacked_state_and_schedules_in_the_chain_are_filled_in():
    params = dict.fromkeys("ab", jnp.ones((2, 3)))
    tx = optax.chain(ox.fuse(ox.presets.transformers()), optax.scale_by_schedule(abs), ox.scale_by_warmup(100))
    fused, schedule, warmup = ox.interop.from_torch(
        one_matrix([1, 2], [3, 4, 5], copies=2), ["a", "b"], tx.init(params)
    )
    assert sorted(stack.tolist() for stack in fused.stacks.values()) == [[[1, 2]] * 2, [[3, 4, 5]] * 2]
    assert schedule.count == warmup.count == 9


@pytest.mark.lenient
def test_nnx_boxes_and_shardings_are_kept():
    like = nnx.Optimizer(
        nnx.Linear(8, 2, use_bias=False, rngs=nnx.Rngs(0)), ox.presets.torch(), wrt=nnx.Param
    ).opt_state
    sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec())
    like = jax.device_put(like, sharding)
    state = ox.interop.from_torch(one_matrix([1, 2], range(8)), ["kernel"], like, transpose="**/kernel")
    assert jax.tree.structure(state) == jax.tree.structure(like)
    assert all(leaf.sharding == sharding for leaf in jax.tree.leaves(state))
    assert_equal(state.moments.rows, np.arange(8))


class Tensor:
    """What `from_torch` uses of a tensor. As in PyTorch, NumPy shares its memory and cannot take bfloat16."""

    def __init__(self, array, dtype):
        self.array, self.dtype = array, dtype

    def detach(self):
        return self

    def cpu(self):
        return self

    def float(self):
        return Tensor(self.array, "torch.float32")

    def numpy(self):
        assert self.dtype != "torch.bfloat16"
        return self.array


@pytest.mark.parametrize("dtype", ["torch.float32", "torch.bfloat16"])
def test_tensors_are_copied(dtype):
    variance = np.ones(4096, np.float32)
    state_dict = {"state": {0: {"step": Tensor(np.float32(3), dtype), "variance": Tensor(variance, dtype)}}}
    state = ox.interop.from_torch(state_dict, ["b"], ox.presets.torch().init({"b": jnp.zeros(4096)}))
    variance[:] = 5
    assert state.moments.count == 3
    assert_equal(state.moments.full, np.ones(4096))


def test_parameters_follow_the_order_of_the_groups_and_may_be_left_out_or_untrained():
    state_dict = {
        "state": {index: {"step": 2, "exp_avg_sq": np.full(2, index)} for index in (1, 2, 3)},
        "param_groups": [{"params": [3, 0]}, {"params": [2, 1]}],
    }
    like = ox.presets.transformers().init(dict.fromkeys("abc", jnp.zeros(2)))
    full = ox.interop.from_torch(state_dict, ["a", "b", None, "c"], like).moments.full
    assert {path: own.tolist() for path, own in full.items()} == {"a": [3, 3], "b": [0, 0], "c": [1, 1]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"paths": PATHS[:-1]}, "paths has 4 entries.* 5 parameters"),
        ({"paths": "linear"}, "paths must be a list"),
        ({"paths": ["linaer", *PATHS[1:]]}, '"linaer".*Nearest paths: "linear"'),
        ({"paths": [None, *PATHS[1:]]}, '"linear", which paths lacks'),
        ({"paths": ["bias", *PATHS[1:]]}, '"bias" more than once'),
        ({"transpose": ["linear", "conv"]}, r'(?s)"conv" has rows.*"linear" has rows of shape \(5,\).*\(3,\)'),
        ({"transpose": "kernel"}, "transpose selects nothing"),
        ({"transpose": 3}, "transpose must be a selector"),
        ({"transpose": {"conv": (1, 0)}}, "permutation"),
        ({"state_dict": {"weight": 1}}, "not the model's"),
        ({"tx": ox.adafactor()}, '"linear" is factored in PyTorch only'),
        ({"tx": ox.presets.transformers(beta1=0.9)}, "momentum here only"),
        ({"tx": optax.adafactor()}, "no Adafactor state"),
        ({"like": ox.adafactor()}, r"tx.init\(params\)"),
        ({"like": jax.ShapeDtypeStruct((), jnp.int32)}, "abstract"),
        ({"first": {"step": 7, "exp_avg": np.ones((3, 5)), "exp_avg_sq": np.ones((3, 5))}}, "not Adafactor's"),
        ({"first": one_matrix(range(3), range(5), step=2)["state"][0]}, '"linear" is at step 2'),
    ],
)
def test_what_does_not_fit_is_refused(change, message):
    run, tx = recipe("transformers")
    change = dict(change)
    run["state_dict"]["state"]["0"] = change.pop("first", run["state_dict"]["state"]["0"])
    like = change.pop("tx", tx).init(arrays(run["params"]))
    with pytest.raises(ValueError, match=message):
        ox.interop.from_torch(**{"state_dict": run["state_dict"], "paths": PATHS, "like": like} | change)


@pytest.mark.parametrize(
    ("key", "group", "options", "message"),
    [
        ("w", {}, {}, 'state has "w", which param_groups lacks'),
        (0, {"betas": (0.9, 0.999)}, {}, "not Adafactor's"),
        (0, {}, {"momentum": 0.9, "momentum_before_rate": True}, "averages before the rate"),
        (0, {}, {"momentum": 0.9, "dtype_momentum": "int8"}, "Pass no dtype_momentum"),
    ],
)
def test_a_state_that_only_seems_to_fit_is_refused(key, group, options, message):
    state_dict = {"state": {key: {"step": 3, "exp_avg_sq": np.ones(2)}}, "param_groups": [{"params": [0], **group}]}
    with pytest.raises(ValueError, match=message):
        ox.interop.from_torch(state_dict, ["w"], ox.adafactor(**options).init({"w": jnp.ones(2)}))
