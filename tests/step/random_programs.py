"""Random models with ops that jump, whose rewritten gradients are compared with plain JAX's in float64.

`python -m tests.step.random_programs FIRST COUNT` checks so many seeds, and prints a line for each. It is a program of
its own so that it gets the default compiler: small arrays without XLA's optimizations round alike however they are cut.
"""

import contextlib
import dataclasses
import sys
import types
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import optaxext as ox
from optaxext._plan.measures import Measures
from optaxext._rewrite.remat import Keep
from optaxext._step import planner

ROWS, WIDTHS, WORDS = (67, 128, 257), (64, 67, 96), (127, 256, 521, 1031)
TOKEN_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
QUICK_COMPILER = {"xla_backend_optimization_level": 0}  # for the references only


def straight_through(z, decided):
    return z + lax.stop_gradient(decided - z)


@jax.custom_vjp
def own_rounding(z):
    return jnp.round(z)


own_rounding.defvjp(lambda z: (jnp.round(z), None), lambda _, grad: (grad,))


@jax.custom_jvp
def own_maximum(z):
    return z.max(1, keepdims=True)


own_maximum.defjvp(lambda z, dz: jax.jvp(lambda z: z.max(1, keepdims=True), z, dz))


def quantized(z, axis):
    scale = jnp.abs(z).max(axis, keepdims=True) / 7
    return straight_through(z / scale, jnp.round(z / scale)) * scale


def routed(z, tokens):
    gates, experts = lax.top_k(z, 2)
    return z + (jax.nn.one_hot(experts, z.shape[1], dtype=z.dtype) * gates[..., None]).sum(1) * 4


def safe_root(z, tokens):
    return jnp.where(z > 0, jnp.sqrt(jnp.where(z > 0, z, 1) + 0.5), 0)


def own_entry(z, tokens):
    return jnp.take_along_axis(z, (tokens.astype(jnp.int32) % z.shape[1])[:, None], 1)


def marked_entry(z, tokens):
    return (z * jax.nn.one_hot(tokens.astype(jnp.int32) % z.shape[1], z.shape[1], dtype=z.dtype)).sum(1, keepdims=True)


def dropout(z, tokens):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), np.float32(0.8), z.shape), z, 0)


# Each keeps the shape of a product `z`. A tie is given a large weight, so that to miss it shows.
ACTIVATIONS = {
    "tanh": lambda z, _: jnp.tanh(z),
    "relu": lambda z, _: jax.nn.relu(z),
    "maximum": lambda z, _: jnp.maximum(z, 0.1),
    "clip": lambda z, _: jnp.clip(z, -1, 1),
    "leaky": lambda z, _: jax.nn.leaky_relu(z, 0.2),
    "threshold": lambda z, _: jnp.where(z > 0.3, z, 0),
    "safe root": safe_root,
    "dropout": dropout,
    "less max": lambda z, _: z - z.max(1, keepdims=True) / 2,
    "less column min": lambda z, _: z - z.min(0, keepdims=True) / 2,
    "over largest": lambda z, _: 3 * z / jnp.abs(z).max(1, keepdims=True),
    "over largest of all": lambda z, _: 3 * z / jnp.abs(z).max(),
    "own maximum": lambda z, _: z - own_maximum(z) / 2,
    "winner": lambda z, _: jnp.where(z == lax.stop_gradient(z.max(1, keepdims=True)), 4 * z, z / 4),
    "top-k mask": lambda z, _: jnp.where(z >= lax.top_k(z, 3)[0][:, -1:], 3 * z, 0),
    "over kth": lambda z, _: 4 * jax.nn.relu(z - lax.top_k(z, 4)[0][:, -1:]),
    "median mask": lambda z, _: jnp.where(z == jnp.sort(z, 1)[:, 40:41], 9 * z + 9, z),
    "own entry": lambda z, tokens: jnp.where(z == own_entry(z, tokens), 9 * z, z),
    "marked entry": lambda z, tokens: jnp.where(z == marked_entry(z, tokens), 9 * z, z),
    "record": lambda z, _: jnp.where(z >= lax.stop_gradient(lax.cummax(z, 1)), 2 * z, 0),
    "argmax": lambda z, _: z * (1 + 4 * jax.nn.one_hot(z.argmax(1), z.shape[1], dtype=z.dtype)),
    "routed": routed,
    "argsort": lambda z, _: jnp.take_along_axis(z, jnp.argsort(z, 1), 1),
    "sign": lambda z, _: straight_through(z, jnp.sign(z)),
    "floor": lambda z, _: straight_through(z, jnp.floor(z)),
    "cast": lambda z, _: straight_through(z, (4 * z).astype(jnp.int8).astype(z.dtype) / 4),
    "own rounding": lambda z, _: own_rounding(2 * z) / 2,
    "quantized rows": lambda z, _: quantized(z, 1),
    "quantized columns": lambda z, _: quantized(z, 0),
    "softmax by hand": lambda z, _: 8 * (e := jnp.exp(z - z.max(1, keepdims=True))) / e.sum(1, keepdims=True),
}


def max_sim(z, tokens):
    rows, words = z.shape[0] // 4 * 4, z.shape[1] // 8 * 8
    return z[:rows, :words].reshape(-1, 4, words // 8, 8).max(3).sum(1).astype(jnp.float32).mean()


def cross_entropy(z, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(z, tokens.astype(jnp.int32) % z.shape[1])


HEADS = {
    "cross entropy": cross_entropy,
    "max": lambda z, _: z.max(1),
    "column min": lambda z, _: z.min(0),
    "max of all": lambda z, _: z.max(),
    "max sim": max_sim,
    "top-k": lambda z, _: lax.top_k(z, 3)[0],
    "top-k softmax": lambda z, _: jax.nn.logsumexp(jnp.where(z >= lax.top_k(z, 4)[0][:, -1:], z, -30), 1),
    "hinge": lambda z, tokens: jnp.maximum(z - own_entry(z, tokens), 0).max(1),
    "pooled": lambda z, _: lax.reduce_window(z, -np.inf, lax.max, (1, 3), (1, 2), "VALID") ** 2,
    "lookup": lambda z, tokens: jnp.take(jnp.tanh(z).T, tokens[:5], 0, mode="clip") ** 2,
    "filled lookup": lambda z, tokens: jnp.take(jnp.tanh(z).T, tokens[:5], 0, fill_value=0.5) ** 2,
}
# Each moves the rows of the last product, or rewrites some of its entries.
SHIFTS = {
    "trimmed": lambda z: z[:-1],
    "trimmed twice": lambda z: z[2:, :-7],
    "tail": lambda z: z[-30:],
    "strided": lambda z: z[1::2],
    "reversed": lambda z: z[::-1],
    "rolled": lambda z: jnp.roll(z, 5, 0),
    "differences": lambda z: z[1:] - z[:-1] / 2,
    "padded": lambda z: (
        jnp.pad(z, [(2, 1), (0, 0)], constant_values=0.5) + jnp.arange(z.shape[1], dtype=z.dtype) / 1024
    ),
    "joined": lambda z: jnp.concatenate([jnp.tanh(z[40:]), z[:45]]),
    "listed": lambda z: z[np.arange(60) * 7 % len(z)],
    "columns set": lambda z: z.at[:, -3:].set(-np.arange(3.0, 6.0, dtype=z.dtype)),
    "rows added to": lambda z: z.at[5:50].add(z[:45] / 2),
    "dynamic window": lambda z: lax.dynamic_slice_in_dim(z, jnp.int32(2) + 1, len(z) - 9),
    "diagonal": lambda z: z - 2 * jnp.diagonal(z).mean(),
    "segments": lambda z: jax.ops.segment_sum(z, jnp.arange(len(z)) // 2, len(z) // 2) / 2,
}


def ragged_product(x, head):
    """Three experts, of which one gets no row."""
    sizes = jnp.array([len(x) // 3, 0, len(x) - len(x) // 3], jnp.int32)
    return lax.ragged_dot(x, jnp.stack([head, 2 * head, head[::-1]]), sizes)


# Most programs are one product and what follows it, since those compile soonest.
SHALLOW = ["tile"] * 11 + ["step"] * 2
DEEP = ["tile", "tile of remat", "step", "step with remat", "step with nested remat and two passes"]


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    rows: int
    width: int
    words: int
    dtype: str
    token_type: str
    layers: int
    is_scanned: bool
    activation: str | None
    head: str
    rewrite: str
    tile_bytes: int
    shift: str | None = None
    is_ragged: bool = False

    @classmethod
    def of(cls, seed):
        rng = np.random.default_rng(seed)

        def pick(options):
            return list(options)[rng.integers(len(options))]

        rows, width, words = pick(ROWS), pick(WIDTHS), pick(WORDS)
        dtype, token_type = pick(["float32", "float32", "bfloat16"]), pick(TOKEN_TYPES)
        tile_bytes = rows * words * jnp.dtype(dtype).itemsize // pick([2, 3, 5, 9, 17, 40])
        if rng.random() < 0.75:
            rewrite, layers, activation, head = pick(SHALLOW), 0, None, pick([*HEADS, *ACTIVATIONS])
        else:
            rewrite, activation, head = pick(DEEP), pick(ACTIVATIONS), pick(HEADS)
            layers = 4 if "nested" in rewrite else pick([1, 1, 2])
        is_scanned = layers > 2 or (layers > 1 and rng.random() < 0.6)
        program = cls(
            seed, rows, width, words, dtype, token_type, layers, is_scanned, activation, head, rewrite, tile_bytes
        )
        if seed % 2 == 0:
            return program
        return dataclasses.replace(program, shift=pick(SHIFTS), is_ragged=bool(rng.random() < 0.25))

    def arguments(self):
        rng = np.random.default_rng(self.seed)

        def normal(*shape):
            return (rng.normal(size=shape) * shape[-2] ** -0.5).astype(jnp.dtype(self.dtype))

        params = {"x": normal(self.rows, 1, self.width)[:, 0], "head": normal(self.width, self.words)}
        if self.layers:
            params["up"] = normal(self.layers, self.width, self.words)
            params["down"] = normal(self.layers, self.words, self.width)
        highest = min(np.iinfo(self.token_type).max, self.words + 9)
        return params, rng.integers(0, highest, self.rows, endpoint=True).astype(self.token_type)

    def loss(self, params, tokens):
        def layer(x, kernels):
            return x + ACTIVATIONS[self.activation](x @ kernels[0], tokens) @ kernels[1] / 2, None

        x = params["x"]
        if self.is_scanned:
            x, _ = lax.scan(layer, x, (params["up"], params["down"]))
        else:
            for at in range(self.layers):
                x, _ = layer(x, (params["up"][at], params["down"][at]))
        z = ragged_product(x, params["head"]) if self.is_ragged else x @ params["head"]
        if self.shift is not None:
            z = SHIFTS[self.shift](z)
            tokens = jnp.resize(tokens, len(z))
        losses = HEADS[self.head](z, tokens) if self.head in HEADS else (ACTIVATIONS[self.head](z, tokens) + 1) ** 2
        return losses.astype(jnp.promote_types(losses.dtype, jnp.float32)).mean()

    def rewritten_gradients(self, params, tokens):
        if "step" not in self.rewrite:
            loss = ox.remat_layers(self.loss) if "remat" in self.rewrite else self.loss
            return jax.jit(jax.grad(ox.tile(loss, self.tile_bytes)))(params, tokens)
        is_nested = "nested" in self.rewrite
        keep = Keep.SOME_INPUTS if is_nested else Keep.ALL_INPUTS if "remat" in self.rewrite else None
        tx = optax.chain(optax.clip_by_global_norm(1e9) if is_nested else optax.identity(), optax.trace(0.0))
        with forced_plan(Measures(keep, self.tile_bytes, is_nested)):
            step = ox.train_step(self.loss, tx, memory_limit="1TiB")
            return step(jax.device_put(params), tx.init(params), tokens)[1][1].trace


@contextlib.contextmanager
def forced_plan(measures):
    """A step under a memory limit takes `measures`, without the compiles of a search."""
    chosen = types.SimpleNamespace(plan=lambda: planner.Plan(measures, limit=1, peak_bytes=0))
    with mock.patch.object(planner, "_Planner", return_value=chosen):
        yield


def relative_error(actual, expected):
    """The largest of the leaves' errors, each relative to its norm. NaN counts as infinite."""
    errors = []
    for ours, exact in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, exact = np.asarray(ours, np.float64), np.asarray(exact, np.float64)
        errors.append(np.linalg.norm(ours - exact) / max(np.linalg.norm(exact), 1e-30))
    return float(np.max(np.nan_to_num(errors, nan=np.inf)))


def check(program):
    """Returns whether the gradient is as near to float64's as rounding allows, and the figures."""
    params, tokens = program.arguments()
    with jax.enable_x64():
        wide = jax.tree.map(lambda leaf: leaf.astype(np.float64), params)
        exact = jax.jit(jax.grad(program.loss), compiler_options=QUICK_COMPILER)(wide, tokens.astype(np.int32))
    error = relative_error(program.rewritten_gradients(params, tokens), exact)
    tolerance = 1e-4 if program.dtype == "float32" else 0.03
    if error <= tolerance:
        return True, f"error {error:.1e}"
    # Near a tie, plain JAX in the same precision decides otherwise than float64 too.
    plain = relative_error(jax.jit(jax.grad(program.loss), compiler_options=QUICK_COMPILER)(params, tokens), exact)
    return error <= tolerance + 2 * plain, f"error {error:.1e}, plain {plain:.1e}"


def main(first, count):
    warnings.simplefilter("ignore", ox.SetupWarning)
    warnings.filterwarnings("error", "train_step could not rewrite|This program could not be tiled")
    failures = 0
    for seed in range(first, first + count):
        try:
            is_right, figures = check(Program.of(seed))
        except Exception as error:
            is_right, figures = False, f"{type(error).__name__}: {str(error)[:300]!r}"
        failures += not is_right
        print("right" if is_right else "WRONG", figures, Program.of(seed), flush=True)
        if seed % 20 == 0:
            jax.clear_caches()
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
