"""Each axis rule's promise: an op that runs by blocks gives what it gives whole. The ops run eagerly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax

from optaxext._program import calls
from optaxext._program.axis_rules import ELEMENTWISE, RULES, axis_mappings, reduction_of
from optaxext._program.blocks import Block
from optaxext._program.graph import Graph
from optaxext._program.slicing import find_slicing, run_block
from tests.program.examples import COLLECTIVES, CUBE, EXAMPLES, NEWER, SIDE, floats

pytestmark = pytest.mark.lenient

VARIED = {"conv_general_dilated", "dot_general", "gather", "random_bits", "reshape", "scatter", "scatter-add"}


def uses_of(name, function, *arguments):
    """Each op of that primitive in the function, with its operands."""
    graph = Graph.of(jax.make_jaxpr(function)(*arguments)).expanded(calls.inlined)
    for op in (op for op in graph.ops if op.name == name):
        yield op, graph.rebuilt(graph.ops, op.inputs).run(*jax.device_put(arguments))


def block_of(array, axis, block):
    """By NumPy alone."""
    if axis is None:
        return array
    units = np.arange(array.shape[axis]).reshape(block.shards, block.length, -1)
    index = (slice(None),) * axis + (units[:, int(block.start) : int(block.start) + block.size].ravel(),)
    return (
        array[index] if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else jax.device_put(np.asarray(array)[index])
    )


def assert_blocks_equal_whole(op, slicing, operands, rng):
    shards = int(rng.choice([count for count in (1, 2) if slicing.length % count == 0]))
    length = slicing.length // shards
    size, whole, partial = length - length // 2, op.run(operands), []
    for start in range(0, length, size):
        block = Block(jnp.int32(start), min(size, length - start), length, shards)
        parts = [block_of(operand, slicing.axes.get(at), block) for at, operand in enumerate(operands)]
        results = run_block(op, slicing, block, parts)
        partial.append(results[0])
        for at, (result, expected) in enumerate(zip(results, whole, strict=True), len(operands)):
            if not slicing.reduces:
                assert_same(result, block_of(expected, slicing.axes.get(at), block))
    if slicing.reduces:
        assert_same(functools.reduce(reduction_of(op).pair, partial), whole[0])
        assert_same(reduction_of(op).along(jnp.stack(partial), (0,)), whole[0])


def assert_same(actual, expected):
    actual, expected = (np.asarray(array).astype(np.complex128) for array in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-6, strict=True)


@given(st.integers(1, 2), st.integers(0, 2), st.integers(1, 2))
def test_a_block_is_read_and_written_at_its_own_entries(shards, start, size):
    array, block = np.arange(48, dtype=np.int32).reshape(2, 24), Block(jnp.int32(start), size, 4, shards)
    own = block_of(array, 1, block)
    assert_same(block.read(array, 1), own)
    assert_same(block.write(jnp.asarray(array), -jnp.asarray(own), 1), np.where(np.isin(array, own), -array, array))


@given(st.sampled_from(["int8", "uint8", "int16", "uint16", "uint32"]), st.sampled_from(["clip", "fill"]), st.data())
def test_a_block_of_a_table_finds_indices_of_any_type(dtype, mode, data):
    limits, table = np.iinfo(dtype), np.arange(1, 257, dtype=np.float32)
    numbers = st.integers(0, limits.max) | st.just(limits.max)
    indices = np.array(data.draw(st.lists(numbers, min_size=3, max_size=3)), dtype)
    ((op, (_, starts)),) = uses_of("gather", lambda *both: jnp.take(*both, mode=mode, fill_value=-1), table, indices)
    blocks = [Block(jnp.int32(start), 1, 2) for start in (0, 1)]
    found = sum(run_block(op, find_slicing(op, {0: 0}), each, [each.read(table, 0), starts])[0] for each in blocks)
    assert_same(found, np.where(indices.astype(int) < 256, indices + 1.0, 256 if mode == "clip" else -1))


def test_every_rule_has_an_example():
    tested_elsewhere = {*calls.ATTENTION, "optaxext_nan_if_nonfinite", "optaxext_old_if_nan"}
    assert (EXAMPLES.keys() | COLLECTIVES.keys()) - tested_elsewhere == RULES.keys() - tested_elsewhere


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in VARIED else name for name in EXAMPLES]
)
def test_blocks_equal_the_whole(name):
    if name in NEWER and not hasattr(lax, "fma"):
        pytest.skip("This JAX has no such primitive.")
    checked = []

    @settings(max_examples=12 if name in VARIED else 1 if name in ELEMENTWISE else 3, phases=[Phase.generate])
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = np.random.default_rng(seed)
        function, *arguments = EXAMPLES[name](rng)
        for op, operands in uses_of(name, function, *arguments):
            assert not op.effects  # a block would repeat them
            mappings = list(axis_mappings(op))
            for mapping in mappings[-1:] if name in ELEMENTWISE else mappings:
                assert_blocks_equal_whole(op, find_slicing(op, mapping), operands, rng)
                checked.append(mapping)

    check()
    assert checked


@pytest.mark.parametrize("name", COLLECTIVES)
def test_blocks_of_a_collective_equal_the_whole(name):
    def by_blocks(x):
        op, (operand,) = next(uses_of(name, COLLECTIVES[name], x))
        slicing, blocks = find_slicing(op, {0: 1}), [Block(start, 3, SIDE) for start in (0, 3)]
        parts = [run_block(op, slicing, block, [block.read(operand, 1)])[0] for block in blocks]
        return jnp.concatenate(parts, 1), op.run([operand])[0]

    options = {"in_specs": jax.P("data"), "out_specs": jax.P("data"), "check_vma": name != "psum"}
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    assert_same(*jax.jit(jax.shard_map(by_blocks, mesh=mesh, **options))(floats(np.random.default_rng(0))))


def two_iterations(x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.cumsum(c[1], 1)), (0, x))[1]


# Each with the axes of its operand along which it treats every entry alone.
PROGRAMS = {
    "jit": (jax.jit(lambda x: x - x.sum(1, keepdims=True)), {0, 2}),
    "jit of a product with itself": (jax.jit(lambda x: x @ x), {0}),
    "jit with a constant": (jax.jit(lambda x: x * np.arange(SIDE**3, dtype="f").reshape(CUBE)), {0, 1, 2}),
    "jit that prints": (jax.jit(lambda x: (jax.debug.callback(lambda _: None, 1), x + 1)[1]), set()),
    "cond": (lambda x: lax.cond(jnp.int32(1) > 0, lambda x: jnp.cumsum(x, 2), lambda x: lax.rev(x, (0,)), x), {1}),
    "scan": (lambda x: lax.scan(lambda c, row: (c + row, c), jnp.ones(CUBE[1:]), x)[1], {1, 2}),
    "scan that transposes its carry": (lambda x: lax.scan(lambda c, _: (c.mT, None), x, length=3)[0], {0}),
    "while": (two_iterations, {0, 2}),
    "while that tests its array": (lambda x: lax.while_loop(lambda c: c.max() < 9, lambda c: 2 * c, x), set()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_by_blocks_only_along_the_axes_that_it_never_mixes(name):
    (function, expected), rng = PROGRAMS[name], np.random.default_rng(0)
    x = floats(rng)
    graph = Graph.of(jax.make_jaxpr(function)(x))
    op = graph.producers[graph.results[0]]
    slicings = {axis: find_slicing(op, {op.inputs.index(graph.inputs[0]): axis}) for axis in range(3)}
    assert {axis for axis, slicing in slicings.items() if slicing} == expected
    for axis in expected:
        assert_blocks_equal_whole(op, slicings[axis], graph.rebuilt(graph.ops, op.inputs).run(x), rng)


def test_two_axes_of_one_result_are_never_sliced_together():
    (op,) = Graph.of(jax.make_jaxpr(lax.dot)(jnp.ones((4, 4)), jnp.ones((4, 4)))).ops
    assert find_slicing(op, {0: 0}).axes == {0: 0, 2: 0}
    assert find_slicing(op, {0: 0, 1: 1}) is None


def test_other_generators_of_random_bits_stay_whole():
    def mappings(key):
        graph = Graph.of(jax.make_jaxpr(lambda key: jax.random.bits(key, CUBE))(key))
        return [mapping for op in graph.ops if op.name == "random_bits" for mapping in axis_mappings(op)]

    assert len(mappings(jax.random.key(0))) == 3
    assert not mappings(jax.random.key(0, impl="rbg"))
    with jax.threefry_partitionable(False):
        assert not mappings(jax.random.key(0))
