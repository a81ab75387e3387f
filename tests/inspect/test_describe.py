import collections
import html.parser
import itertools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.core import freeze
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from optaxext._inspect.folding import fold_paths
from optaxext._inspect.table import show_bytes

pytestmark = pytest.mark.lenient


def abstract(*shape, dtype=jnp.float32, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def rows_of(report):
    return [re.split(r"\s{2,}", line) for line in str(report).splitlines()]


OPTIMIZERS = {
    "adafactor": lambda: ox.adafactor(momentum=0.9, dtype_momentum="bfloat16"),
    "stack": lambda: ox.accumulate(ox.skip_spikes(ox.fuse(optax.chain(optax.adam(1.0), ox.kahan_summation()))), 2),
    "optax_adafactor": optax.adafactor,
    "adamw": lambda: optax.adamw(1.0),
    "sgd": lambda: optax.sgd(1.0),
    "sm3": lambda: optax.sm3(1.0),
    "lbfgs": optax.lbfgs,
    "noisy_sgd": lambda: optax.noisy_sgd(1.0, key=0),
    "multi_steps": lambda: optax.MultiSteps(optax.lion(1.0), 2),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(1.0),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_bytes_equal_those_of_the_real_state(name):
    params = {"w": jnp.ones((128, 128)), "a": jnp.ones(128, jnp.bfloat16), "b": jnp.ones(128, jnp.bfloat16)}
    tx = OPTIMIZERS[name]()
    report = ox.describe(tx, jax.eval_shape(lambda: params))
    assert report.param_bytes == nbytes(params)
    assert report.state_bytes == report.state_bytes_per_device == nbytes(tx.init(params))
    assert report.adamw_state_bytes == nbytes(optax.adamw(1.0).init(params))
    assert 0 <= report.shared_state_bytes < 2000


def test_only_the_counters_are_shared_state():
    tx = optax.adam(optax.linear_schedule(1.0, 0.0, 10))  # an int32 for Adam, and one for the schedule
    assert ox.describe(tx, {"w": jnp.ones((4, 4)), "b": jnp.ones(())}).shared_state_bytes == 8


def test_savings_count_parameters_gradients_and_state():
    report = ox.describe(optax.sgd(1.0, momentum=0.9), {"w": abstract(1000, 1000)})
    assert report.savings_percent == pytest.approx(25, abs=1e-3)
    assert "25.0% less" in str(report)
    assert "25.0% more" in str(ox.describe(ox.accumulate(optax.adam(1.0), 2), {"w": abstract(1000, 1000)}))


def test_each_leaf_has_its_group_factoring_and_bytes():
    inner = ox.partition(
        {"stacked": ox.Group(ox.adafactor(axes=ox.Axes(stack=0)), "s"), "rest": ox.Group(ox.adafactor())}
    )
    tx = ox.partition({"ice": ox.Group(None, "f"), "adam": ox.Group(optax.adam(1.0), "e"), "body": ox.Group(inner)})
    params = {"f": abstract(9), "e": abstract(7), "s": abstract(3, 128, 256), "v": abstract(5), "n": jnp.arange(2)}
    report = ox.describe(tx, params)
    assert {path: (x.group, x.frozen, x.factoring, x.state_bytes) for path, x in report.leaves.items()} == {
        "f": ("ice", True, None, 0),
        "e": ("adam", False, None, 2 * 7 * 4),
        "s": ("body/stacked", False, "3 of 128 x 256", 3 * (128 + 256) * 4),
        "v": ("body/rest", False, "full", 5 * 4),
        "n": (None, True, None, 0),
    }
    adam = report.groups["adam"]
    assert (adam.leaf_count, adam.param_count, adam.param_bytes, adam.state_bytes) == (1, 7, 28, 56)
    assert ["ice", "1", "9", "36 B", "0 B"] in rows_of(report)


def test_the_factoring_of_optaxs_adafactor_is_shown_too():
    report = ox.describe(optax.adafactor(), {"w": abstract(256, 4, 128), "small": abstract(4, 4), "one": abstract(1)})
    factoring = {path: leaf.factoring for path, leaf in report.leaves.items()}
    assert factoring == {"w": "4 of 256 x 128", "small": "full", "one": "full"}


def test_state_is_not_given_to_a_parameter_with_a_like_name():
    params = {"b1": abstract(3), "count": abstract(5), "mu": {"b1": abstract(7)}}
    report = ox.describe(optax.inject_hyperparams(optax.adam)(1.0), params)
    assert {path: leaf.state_bytes for path, leaf in report.leaves.items()} == {"b1": 24, "count": 40, "mu/b1": 56}


def test_a_list_of_arrays_in_a_parameters_place_belongs_to_it():
    assert ox.describe(optax.sm3(1.0), [abstract(3, 5)]).leaves["0"].state_bytes == (3 + 5 + 15) * 4


class Layer(eqx.Module):
    kernel: jax.Array
    activation: object = jax.nn.relu


@pytest.mark.parametrize(
    "contain",
    [
        lambda w: freeze({"kernel": nn.Partitioned(w, ("data", None))}),
        lambda w: nnx.State({"kernel": nnx.Param(w)}),
        Layer,
        collections.namedtuple("Weights", "kernel"),
    ],
    ids=["linen", "nnx", "equinox", "namedtuple"],
)
def test_every_container_gives_the_same_report(contain):
    tx = ox.partition({"all": ox.Group(optax.chain(ox.adafactor(), optax.trace(0.9)))})
    report = ox.describe(tx, contain(jnp.ones((128, 128))))
    assert report == ox.describe(tx, {"kernel": abstract(128, 128)})
    assert report.leaves["kernel"].state_bytes == (128 * 128 + 2 * 128) * 4


def test_odd_trees_are_reported():
    assert ox.describe(ox.adafactor(), {}).param_bytes == 0
    assert "Parameters: 0 in 0 B" in str(ox.describe(ox.adafactor(), {}))
    assert ox.describe(optax.adam(1.0), abstract(4)).leaves[""].state_bytes == 32
    report = ox.describe(ox.adafactor(), {"empty": abstract(0, 3), "number": 1.0, "none": None})
    assert {path: leaf.state_bytes for path, leaf in report.leaves.items()} == {"empty": 0, "number": 4}


def test_a_jitted_init_is_described_every_time():
    plain, params = ox.partition({"body": ox.Group(ox.adafactor())}), {"w": abstract(128, 128)}
    tx = optax.GradientTransformation(jax.jit(plain.init), plain.update)
    jax.eval_shape(tx.init, params)
    assert [ox.describe(tx, params).leaves["w"].factored for _ in range(2)] == [True, True]


def test_buckets_have_counts_and_bytes():
    params = {f"a{index}": abstract(4, 2) for index in range(7)} | {"alone": abstract(3)}
    report = ox.describe(ox.fuse(optax.adam(1.0), window_size=3), params)
    buckets = [(bucket.paths, bucket.param_bytes, bucket.state_bytes) for bucket in report.buckets.values()]
    assert buckets == [(("a0", "a1", "a2"), 96, 192), (("a3", "a4", "a5"), 96, 192)]
    assert report.leaves["a6"].bucket is None
    assert {leaf.state_bytes for path, leaf in report.leaves.items() if path != "alone"} == {64}
    assert ["a0+2, ...", "2", "6", "48", "192 B", "384 B"] in rows_of(report)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_bytes_per_device_equal_those_of_the_real_shards(kind):
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind,) * 2)
    specs = {"w": P("data", "model"), "a": P("data"), "b": P("data")}
    params = {"w": jnp.ones((256, 128)), "a": jnp.ones(8), "b": jnp.ones(8)}
    params = jax.device_put(params, {path: NamedSharding(mesh, spec) for path, spec in specs.items()})
    tx = ox.fuse(ox.adafactor())
    report, state = ox.describe(tx, params), jax.jit(tx.init, out_shardings=ox.state_shardings(tx, params))(params)
    assert report.state_bytes_per_device == nbytes(jax.tree.map(lambda x: x.addressable_data(0), state))
    assert report.param_bytes_per_device == nbytes(jax.tree.map(lambda x: x.addressable_data(0), params))
    assert {path: leaf.state_bytes_per_device for path, leaf in report.leaves.items()} == {"w": 512, "a": 8, "b": 8}


def test_seventy_billion_parameters_fit_a_few_rows():
    sharding = NamedSharding(AbstractMesh((64, 4), ("data", "model")), P("data", "model"))
    layer = {f"w{index}": abstract(8192, 28672, dtype=jnp.bfloat16, sharding=sharding) for index in range(4)}
    report = ox.describe(ox.adafactor(), {"layers": [layer] * 75})
    assert report.param_count == 300 * 8192 * 28672
    assert report.state_bytes == 300 * (8192 + 28672) * 4 + 8
    row, end = rows_of(report)[2:4]
    assert row[:5] == ["layers/{0..74}/w{0..3}", "bfloat16[8192,28672]", "8192 x 28672", "300", "70,464,307,200"]
    assert row[5:] == ["131.2 GiB", "42.2 MiB", "525.0 MiB", "8.3 MiB"]
    assert end == [""]


def test_layers_that_are_treated_differently_are_not_folded():
    tx = ox.partition({"ice": ox.Group(None, ["l_0", "l_1"]), "rest": ox.Group(optax.sgd(1.0))})
    report = ox.describe(tx, {f"l_{index}": abstract(5 if index == 7 else 4) for index in range(12)})
    assert [row[0] for row in rows_of(report)[2:6]] == ["l_{0,1}", "l_{2..6,8..11}", "l_7", ""]


def expand(name):
    def numbers(text):
        if ",..," in text:
            first, second, _, last = text.split(",")
            return range(int(first), int(last) + 1, int(second) - int(first))
        ends = [part.split("..") for part in text.split(",")]
        return [number for end in ends for number in range(int(end[0]), int(end[-1]) + 1)]

    parts = [numbers(part) if index % 2 else [part] for index, part in enumerate(re.split("[{}]", name))]
    return {"".join(map(str, choice)) for choice in itertools.product(*parts)}


@given(st.sets(st.tuples(st.integers(0, 12), st.integers(0, 2), st.integers(0, 1)), min_size=1), st.integers(1, 3))
def test_a_folded_name_stands_for_exactly_its_paths(numbers, stride):
    paths = [f"block{a}/{b}/w_{c}" for a, b, c in numbers] + [f"even/{index}" for index in range(0, 12, stride)]
    folded = fold_paths(dict.fromkeys(paths))
    assert sorted(itertools.chain(*folded.values())) == sorted(paths)
    assert all(expand(name) == set(members) for name, members in folded.items())


def test_names_stay_text_in_a_notebook_and_in_a_terminal():
    names = ["<script>alert(1)</script>", "a &amp; $b$", "two\nlines\x1b[2J"]
    report = ox.describe(ox.partition({"<b>": ox.Group(optax.sgd(1.0))}), dict.fromkeys(names, abstract(2)))
    parser, tags, texts = html.parser.HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert not tags & {"script", "b"}
    assert {*names[:2], "<b>"} <= set(texts)
    assert r"two\nlines\x1b[2J" in str(report)


def test_wide_characters_keep_the_columns_aligned():
    first, second = str(ox.describe(optax.sgd(1.0), {"abcd": abstract(2), "重み": abstract(2)})).splitlines()[2:4]
    assert first.removeprefix("abcd") == second.removeprefix("重み")


@pytest.mark.parametrize(("count", "text"), [(1023, "1023 B"), (1536, "1.5 KiB"), (2**20 - 1, "1.0 MiB")])
def test_sizes_are_in_binary_units(count, text):
    assert show_bytes(count) == text


def test_a_module_in_place_of_its_parameters_is_refused():
    with pytest.raises(ValueError, match="describe needs parameters"):
        ox.describe(ox.adafactor(), nn.Dense(3))


def test_the_accumulation_buffer_is_named_beside_the_comparison():
    params = {"kernel": jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)}
    report = ox.describe(ox.accumulate(ox.adafactor(), 4), params)
    assert report.buffer_bytes == 256 * 256 * 4
    assert "for accumulation" in str(report)
    assert "for accumulation" not in str(ox.describe(ox.adafactor(), params))
