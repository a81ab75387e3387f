import re

import jax.numpy as jnp
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optaxext as ox
from optaxext._tree.selectors import check_selector, matches, require_match, select

LEAVES = {
    "bias": jnp.ones(2),
    "embed/embedding": jnp.ones((2, 2)),
    "enc/0/bias": jnp.ones(2),
    "enc/0/kernel": jnp.ones((2, 2)),
}


@pytest.mark.parametrize(
    ("selector", "paths"),
    [
        ("bias", {"bias"}),
        ("**/bias", {"bias", "enc/0/bias"}),
        ("*/bias", set()),
        ("enc", set()),
        ("enc/**", {"enc/0/bias", "enc/0/kernel"}),
        ("e*/*", {"embed/embedding"}),
        ("enc/[0-3]/k?rnel", {"enc/0/kernel"}),
        (re.compile(r"\d/b"), {"enc/0/bias"}),
        (lambda path, leaf: leaf.ndim == 2, {"embed/embedding", "enc/0/kernel"}),
        (["bias", re.compile("kernel")], {"bias", "enc/0/kernel"}),
    ],
)
def test_selectors_pick_by_whole_path(selector, paths):
    assert select(selector, LEAVES) == paths


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["a", "ab", "a*", "*", "**"]), min_size=1, max_size=4),
    st.lists(st.sampled_from(["a", "ab", "b"]), min_size=1, max_size=4),
)
def test_a_glob_means_what_its_regular_expression_does(glob, path):
    pattern = "".join("(/[^/]+)*" if part == "**" else "/" + part.replace("*", "[^/]*") for part in glob)
    assert matches("/".join(glob), "/".join(path), None) == bool(re.fullmatch(pattern, "/" + "/".join(path)))


@pytest.mark.parametrize("selector", ["embedding/**", ["bias", "embedding/**"]])
def test_a_selector_that_matches_nothing_lists_the_nearest_paths(selector):
    with pytest.raises(ValueError, match=re.escape('with "embedding/**". Nearest paths: embed/embedding')):
        require_match("The group", selector, LEAVES)


def test_inside_a_wrapper_selectors_see_the_whole_tree_and_true_dtypes():
    params = {"bias": jnp.ones(2, jnp.bfloat16), "enc": {"kernel": jnp.ones(2)}, "scale": jnp.ones(2)}
    decays = ox.adafactor(0.5, weight_decay=1.0, weight_decay_mask=["enc/**", lambda _, leaf: leaf.dtype == "bfloat16"])
    groups = {"enc": ox.Group(None, "enc/**"), "rest": ox.Group(optax.chain(optax.trace(0.9), decays))}
    tx = ox.partition(groups)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert [float(updates[name][0]) for name in ("bias", "scale")] == [-0.5, 0.0]


def test_what_is_no_selector_is_refused():
    with pytest.raises(ValueError, match="select must be a selector, got 3"):
        check_selector("select", 3)
    with pytest.raises(ValueError, match=re.escape("takes (path, leaf)")):
        select(lambda path: True, LEAVES)
