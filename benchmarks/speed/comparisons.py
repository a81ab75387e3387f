"""The comparisons. Each maps a number of rounds to `{contender: figures}`, and its first contender is the baseline."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optaxext as ox
from benchmarks.common import workloads
from benchmarks.common.timing import compare, compiled, optimizer_step, optimizers
from benchmarks.speed.optimizer_comparisons import light_optimizers, muon
from benchmarks.speed.torch_peers import torch_peers

Figures = dict[str, dict[str, float | None]]

RATE = 1e-3


def adafactor(rounds: int) -> Figures:
    """T5-small in float32"""
    txs = _adafactors() | {"ox.fuse(ox.adafactor)": ox.fuse(ox.adafactor(RATE))}
    txs |= {"optax.adamw": optax.adamw(RATE), "optax.sgd": optax.sgd(RATE)}
    return compare(optimizers(txs, workloads.t5_small()) | torch_peers(workloads.t5_small(), RATE), rounds)


def bfloat16(rounds: int) -> Figures:
    """T5-small in bfloat16"""
    unrounded = ox.adafactor(RATE, rounding=None)
    txs = _adafactors() | {
        "ox.adafactor, rounding=None": unrounded,
        "ox.adafactor, kahan_summation": optax.chain(unrounded, ox.kahan_summation()),
        "the same in a group": ox.partition({"all": ox.Group(optax.chain(unrounded, ox.kahan_summation()))}),
        "ox.adafactor, int8 residue": optax.chain(unrounded, ox.kahan_summation("int8")),
        "ox.adafactor, stochastic_rounding": optax.chain(unrounded, ox.stochastic_rounding()),
        "optax.adamw": optax.adamw(RATE),
    }
    return compare(optimizers(txs, workloads.t5_small(jnp.bfloat16)), rounds)


def rounding(rounds: int) -> Figures:
    """What the default rounding costs on T5-small in bfloat16"""
    txs = {"ox.adafactor, rounding=None": ox.adafactor(RATE, rounding=None), "ox.adafactor": ox.adafactor(RATE)}
    return compare(optimizers(txs, workloads.t5_small(jnp.bfloat16)), rounds)


def clipped(rounds: int) -> Figures:
    """T5-small after a global-norm clip: Optax's in the first three rows"""
    txs = _adafactors() | {"optax.adamw": optax.adamw(RATE)}
    chains = {name: optax.chain(optax.clip_by_global_norm(1.0), tx) for name, tx in txs.items()}
    chains["clip_globally"] = ox.clip_globally(ox.adafactor(RATE), 1.0)
    chains["a config's clip"] = ox.config.build({"learning_rate": RATE, "clip_norm": 1.0})
    return compare(optimizers(chains, workloads.t5_small()), rounds)


def wrapped(rounds: int) -> Figures:
    """T5-small with Adafactor inside what a real run puts around it"""
    selectors = {"embedding": "shared/**", "norms": "**/norm", "rest": None}
    members = {name: ox.Group(ox.adafactor, glob, learning_rate=RATE) for name, glob in selectors.items()}
    txs = {
        "ox.adafactor": ox.adafactor(RATE),
        "clip, guard and groups": ox.skip_spikes(ox.partition(members, clip_norm=1.0)),
        "monitor": ox.monitor(ox.adafactor(RATE)),
    }
    return compare(optimizers(txs, workloads.t5_small()), rounds)


def accumulate(rounds: int) -> Figures:
    """T5-small around Adafactor, mean of 8 micro-steps"""
    # Every micro-batch has the same gradient, so each rule closes its shortest window: its most costly case.
    rules = {
        "ox.accumulate, window of 8": 8,
        "AngleThreshold, windows of 2": ox.AngleThreshold(),
        "NoiseScale, windows of 2": ox.NoiseScale(),
        "GradientDirection, windows of 4": ox.GradientDirection(check_every=2, max_batches=4),
    }
    txs = {"optax.MultiSteps, window of 8": optax.MultiSteps(optax.adafactor(RATE), 8)}
    txs |= {name: ox.accumulate(ox.adafactor(RATE), rule) for name, rule in rules.items()}
    return compare(optimizers(txs, workloads.t5_small(), steps=8), max(1, rounds // 3))


def adapters(rounds: int) -> Figures:
    """Adapters: 500 small leaves"""
    txs = {
        "optax.adafactor": optax.adafactor(RATE, min_dim_size_to_factor=8),
        "ox.adafactor": _small_adafactor(),
        "ox.fuse(ox.adafactor)": ox.fuse(_small_adafactor()),
        "optax.adamw": optax.adamw(RATE),
        "ox.fuse(optax.adamw)": ox.fuse(optax.adamw(RATE)),
        "optax.sgd": optax.sgd(RATE),
    }
    return compare(optimizers(txs, workloads.adapters()), rounds)


def many_adapters(rounds: int) -> Figures:
    """Fused Adafactor at ten times the leaves"""
    contenders = {}
    for pairs in (250, 2500):
        contenders |= optimizers({f"{2 * pairs} leaves": ox.fuse(_small_adafactor())}, workloads.adapters(pairs=pairs))
    return compare(contenders, rounds)


def groups(rounds: int) -> Figures:
    """T5-small in four groups"""
    factories = {"embedding": optax.adam, "norm": optax.sgd, "mlp": ox.adafactor, "": ox.adafactor}

    def word_in(path: str) -> str:
        return next(word for word in factories if word in path)

    def part(tree: dict[str, Any], word: str) -> dict[str, Any]:
        return {path: leaf for path, leaf in tree.items() if word_in(path) == word}

    def init_apart(params: Any) -> Any:
        return {word: factory(RATE).init(part(params, word)) for word, factory in factories.items()}

    def update_apart(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, new = {}, {}
        for word, factory in factories.items():
            own, new[word] = factory(RATE).update(part(grads, word), state[word], part(params, word))
            updates |= own
        return updates, new

    members = {
        word or "rest": ox.Group(
            factory, (lambda path, _, word=word: word in path) if word else None, learning_rate=RATE
        )
        for word, factory in factories.items()
    }
    apart = optax.GradientTransformation(init_apart, update_apart)
    return compare(
        optimizers({"four apart": apart, "ox.partition": ox.partition(members)}, workloads.t5_small()), 3 * rounds
    )


def tracing(rounds: int) -> Figures:
    """Tracing a partition of four groups"""
    selectors = {"a": "*0/down", "b": "**/down", "c": "*0/up", "d": None}
    tx = ox.partition({name: ox.Group(ox.adafactor, glob, learning_rate=RATE) for name, glob in selectors.items()})
    figures: Figures = {}
    for pairs in (500, 5000):
        shapes = workloads.adapters(pairs=pairs)
        state = jax.eval_shape(tx.init, shapes)
        start = time.perf_counter()
        optimizer_step(tx).trace(shapes, state, shapes)
        figures[f"{2 * pairs} leaves"] = {"trace_s": time.perf_counter() - start}
    return figures


def training(rounds: int) -> Figures:
    """A whole training step of the demo's model"""
    return _training_steps(rounds, width=128, layers=2)


def wide_training(rounds: int) -> Figures:
    """The same at width 512 with 6 layers"""
    return _training_steps(rounds, width=512, layers=6)


_OPTIMIZER_COMPARISONS = (
    adafactor,
    bfloat16,
    rounding,
    clipped,
    wrapped,
    accumulate,
    adapters,
    many_adapters,
    groups,
    tracing,
)
COMPARISONS = {
    each.__name__: each for each in (*_OPTIMIZER_COMPARISONS, light_optimizers, muon, training, wide_training)
}


def _adafactors() -> dict[str, Any]:
    txs = {"optax.adafactor": optax.adafactor(RATE), "ox.adafactor": ox.adafactor(RATE)}
    if jax.default_backend() != "cpu":
        txs["ox.adafactor, pallas"] = ox.adafactor(RATE, backend="pallas")
    return txs


def _small_adafactor() -> Any:
    return ox.adafactor(RATE, axes=ox.Axes(min_size=8))


def _training_steps(rounds: int, **size: int) -> Figures:
    from optaxext.demo.data import load_corpus
    from optaxext.demo.model import Size, init_model
    from optaxext.demo.training import make_train_step

    batch, contenders = jnp.asarray(load_corpus().batch(0)), {}
    for name, tx in (_adafactors() | {"optax.adamw": optax.adamw(RATE)}).items():
        graph, params = init_model(Size(**size))
        contenders[name] = compiled(make_train_step(graph, tx, in_backward=False), params, tx.init(params), batch)
    return compare(contenders, rounds)
