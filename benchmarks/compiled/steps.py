"""The steps that `benchmarks.compiled` compiles. Run that module, which keeps libtpu off the network."""

import importlib.metadata
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, NamedSharding, PartitionSpec, make_single_device_sharding

import optaxext as ox
from benchmarks.common import workloads
from benchmarks.compiled import program_text
from benchmarks.compiled.targets import ADAMW, OPTAX, PALLAS, XLA, Table
from optaxext._step.cards import CARDS, card_devices

RATE = 1e-2
COVERAGE = {
    "smallest": (128, 128),
    "no block divides it": (1001, 3001),
    "stack": (4, 4096, 11008),
    "ragged stack": (3, 2001, 1000),
    "vocabulary by rows": (50257, 768),
    "widest on a GPU": (4100, 16384),
}


def versions() -> dict[str, str | None]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {name: installed.get(name) for name in ("jax", "optax", "libtpu", "jax-cuda13-plugin")}


def on_tpu() -> Table:
    pallas = ox.adafactor(RATE, backend="pallas")
    in_bfloat16 = {f"{OPTAX}, bfloat16": optax.adafactor(RATE), f"{XLA}, bfloat16": ox.adafactor(RATE)}
    in_bfloat16[f"{PALLAS}, bfloat16"] = pallas
    clipped = {
        f"{OPTAX}, clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.adafactor(RATE)),
        f"{XLA}, clipped": ox.clip_globally(ox.adafactor(RATE), 1.0),
        f"{PALLAS}, clipped": ox.clip_globally(pallas, 1.0),
    }
    accumulating = {
        "optax.MultiSteps(8)": optax.MultiSteps(optax.adafactor(RATE), 8).gradient_transformation(),
        "ox.accumulate(8)": ox.accumulate(ox.adafactor(RATE), 8),
        "ox.accumulate(8), pallas": ox.accumulate(pallas, 8),
        "ox.accumulate(AngleThreshold)": ox.accumulate(ox.adafactor(RATE), ox.AngleThreshold()),
        "ox.accumulate(GradientDirection)": ox.accumulate(ox.adafactor(RATE), ox.GradientDirection()),
        "ox.accumulate(NoiseScale)": ox.accumulate(ox.adafactor(RATE), ox.NoiseScale()),
    }
    table = {}
    for name, tx in (_optimizers() | in_bfloat16 | clipped | accumulating).items():
        params = workloads.large(jnp.bfloat16 if name in in_bfloat16 else jnp.float32)
        step = _compile_on(tpu(), tx, params)
        passes = round(step.cost_analysis()["bytes accessed"] / _bytes(params), 3)
        # The cost analysis does not know how often a loop or a branch runs.
        table[name] = {"passes": None if name in accumulating else passes, "temporary_mib": _temporary_mib(step)}
    return table


def offloaded() -> Table:
    """What a step holds in a TPU's own memory, with the parameters and the gradients."""
    table, params = {}, {str(index): jax.ShapeDtypeStruct((4096, 4096), jnp.float32) for index in range(32)}
    for name, tx in {ADAMW: optax.adamw(RATE), "ox.offload(optax.adamw)": ox.offload(optax.adamw(RATE))}.items():
        mesh = jax.make_mesh((1,), ("chip",), (AxisType.Auto,), devices=[tpu()])
        placed = jax.tree.map(lambda leaf, mesh=mesh: _placed(leaf, NamedSharding(mesh, PartitionSpec())), params)
        state = jax.tree.map(_placed, jax.eval_shape(tx.init, placed), ox.state_shardings(tx, placed))
        use = _compile(tx, placed, state).memory_analysis()
        table[name] = {
            "device_mib": _mib(use.argument_size_in_bytes + use.temp_size_in_bytes),
            "host_mib": _mib(use.host_argument_size_in_bytes),
        }
    return table


def on_gpu() -> Table:
    table, params = {}, workloads.large()
    for name, tx in _optimizers().items():
        step = _compile_on(_gpu(), tx, params)
        kernels, moved = program_text.kernels_and_bytes(step.as_text())
        passes = round(moved / _bytes(params), 3)
        table[name] = {"kernels": kernels, "bytes": moved, "passes": passes, "temporary_mib": _temporary_mib(step)}
    return table


def coverage() -> Table:
    """The number of Pallas calls in the step of one leaf."""
    tx = ox.adafactor(RATE, backend="pallas")
    return {
        f"{name} {shape}": {
            f"{chip} {dtype}": program_text.pallas_calls(
                _compile_on(device, tx, jax.ShapeDtypeStruct(shape, dtype)).as_text()
            )
            for chip, device in {"v5e": tpu(), "H100": _gpu()}.items()
            for dtype in ("float32", "bfloat16")
        }
        for name, shape in COVERAGE.items()
    }


def on_pod() -> Table:
    pod = topologies.get_topology_desc("v5e:16x16", "tpu")
    params = _transformer_70b(jax.make_mesh((16, 16), ("fsdp", "tensor"), (AxisType.Auto,) * 2, devices=pod.devices))
    axes = {"layers/**": ox.Axes(stack=0)}
    optimizers = {ADAMW: optax.adamw(RATE), OPTAX: optax.adafactor(RATE)}
    optimizers |= {XLA: ox.adafactor(RATE, axes=axes), PALLAS: ox.adafactor(RATE, axes=axes, backend="pallas")}
    table = {}
    for name, tx in optimizers.items():
        state = jax.tree.map(_placed, jax.eval_shape(tx.init, params), ox.state_shardings(tx, params))
        step = _compile(tx, params, state)
        kinds, sizes = program_text.collectives(step.as_text())
        table[name] = {
            "params_mib": _mib(_bytes(params)),
            "state_mib": _mib(_bytes(state)),
            "temporary_mib": _temporary_mib(step),
            "collectives": dict(kinds),
            "exchanged_mib": _mib(sum(sizes)),
        }
    return table


PARTS: dict[str, Callable[[], Table]] = {
    "tpu": on_tpu,
    "offload": offloaded,
    "gpu": on_gpu,
    "coverage": coverage,
    "pod": on_pod,
}


def _optimizers() -> dict[str, optax.GradientTransformation]:
    return {
        "optax.sgd": optax.sgd(RATE),
        ADAMW: optax.adamw(RATE),
        OPTAX: optax.adafactor(RATE),
        XLA: ox.adafactor(RATE),
        PALLAS: ox.adafactor(RATE, backend="pallas"),
    }


def _transformer_70b(mesh: jax.sharding.Mesh) -> workloads.Shapes:
    """70.6 billion float32 parameters, with the layers stacked and every matrix split along both mesh axes."""
    layers, model, hidden, keys, vocabulary = 80, 8192, 28672, 1024, 128256
    into, back = ("fsdp", "tensor"), ("tensor", "fsdp")
    per_layer = {
        "query": ((model, model), into),
        "key": ((model, keys), into),
        "value": ((model, keys), into),
        "out": ((model, model), back),
        "gate": ((model, hidden), into),
        "up": ((model, hidden), into),
        "down": ((hidden, model), back),
        "attention_norm": ((model,), ("fsdp",)),
        "mlp_norm": ((model,), ("fsdp",)),
    }
    leaves = {f"layers/{name}": ((layers, *shape), (None, *split)) for name, (shape, split) in per_layer.items()}
    leaves |= {"embedding": ((vocabulary, model), back), "head": ((model, vocabulary), into)}
    leaves |= {"norm": ((model,), ("fsdp",))}
    return {
        path: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, PartitionSpec(*split)))
        for path, (shape, split) in leaves.items()
    }


def tpu() -> Any:
    return topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]


def _gpu() -> Any:
    return card_devices(CARDS["h100"], 1)[0]


def _compile_on(device: Any, tx: optax.GradientTransformation, params: Any) -> Any:
    sharding = make_single_device_sharding(device)
    return _compile(tx, *jax.tree.map(lambda leaf: _placed(leaf, sharding), (params, jax.eval_shape(tx.init, params))))


def _compile(tx: optax.GradientTransformation, params: Any, state: Any) -> Any:
    """`update` and `apply_updates`, in place."""

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    shardings = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
    return jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings).lower(params, state, params).compile()


def _placed(leaf: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def _bytes(tree: Any) -> int:
    """On one device."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def _temporary_mib(step: Any) -> float:
    return _mib(step.memory_analysis().temp_size_in_bytes)


def _mib(size: float) -> float:
    return round(size / 2**20, 2)
