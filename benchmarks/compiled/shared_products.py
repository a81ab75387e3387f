"""How NorMuon's matrix products are shared between 8 FSDP devices, and what share of an 8B step they are.

Products are counted in the compiled program of one device, each as often as the loops around it run. Those of the
model are taken off by counting the same step under SGD. Nothing is run.
"""

import functools
import json
import math
import re
import sys
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from benchmarks.common import study

DEVICES, LAYERS = 8, 32
MOST_SHARE = 1.5 / DEVICES

_DEFINITION = re.compile(r"(%\S+) = \w+\[([\d,]*)\]")
_DOT = re.compile(r"(%\S+) = \S+ dot\((%[^,]+),.*lhs_contracting_dims=\{([\d,]*)\}")
_CALLED = re.compile(r"(?:calls|to_apply|body)=(%[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')

# Llama 3.1 8B: the matrices of one of its 32 layers, its head, and the tokens of a sequence.
_LLAMA_LAYER = Counter({(4096, 4096): 2, (4096, 1024): 2, (4096, 14336): 2, (14336, 4096): 1})
_LLAMA_WIDTH, _LLAMA_VOCABULARY, _LLAMA_CONTEXT = 4096, 128256, 2048
_SETTINGS: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16": {"dtype_compute": "bfloat16"},
    "polar_express, 4 rounds": {"coefficients": "polar_express", "iterations": 4},
    "polar_express, 3 rounds": {"coefficients": "polar_express", "iterations": 3},
}


def product_flops(text: str) -> int:
    """Two operations for each term of each `dot` in a compiled CPU program."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    @functools.cache
    def count(name: str) -> int:
        shapes = {own: _sizes(shape) for own, shape in _DEFINITION.findall(bodies[name])}
        total = 0
        for line in bodies[name].splitlines():
            if " conditional(" in line or (" while(" in line and not _TRIPS.search(line)):
                raise ValueError(f"How often this runs is not known: {line[:200]}")
            if dot := _DOT.search(line):
                total += 2 * math.prod(shapes[dot[1]]) * math.prod(shapes[dot[2]][axis] for axis in _sizes(dot[3]))
            trips = int(match[1]) if (match := _TRIPS.search(line)) else 1
            total += trips * sum(map(count, _CALLED.findall(line)))
        return total

    return count(re.findall(r"^ENTRY (%\S+)", text, re.MULTILINE)[0])


def largest_gather(text: str) -> int:
    """The entries of the largest array that an all-gather returns."""
    return max((math.prod(_sizes(shape)) for shape in re.findall(r"\[([\d,]*)\]\S* all-gather\(", text)), default=0)


def sharing(
    *, is_scanned: bool, kind: AxisType, in_backward: bool = True, layers: int = LAYERS, width: int = 64
) -> dict[str, float]:
    """One device's share of the products, and the most layers of one matrix that it gathers at once."""

    def programs(devices: int) -> list[str]:
        mesh = jax.make_mesh((devices,), ("data",), (kind,), devices=jax.devices()[:devices])
        normuon = ox.normuon(1e-3, matrices="**", axes=ox.Axes(stack=0) if is_scanned else ox.Axes())
        return [_compiled(tx, mesh, is_scanned, in_backward, layers, width) for tx in (normuon, optax.sgd(1e-3))]

    shared, alone = programs(DEVICES), programs(1)
    own, every = (product_flops(normuon) - product_flops(sgd) for normuon, sgd in (shared, alone))
    return {"share": own / every, "gathered_layers": largest_gather(shared[0]) / (4 * width**2)}


def llama_shares() -> dict[str, dict[str, float]]:
    """For each setting, its operations on a GPU, and their share of a whole step's without remat.

    A token takes 6 operations for each weight that it meets, and 12 times the width for each token that it attends to.
    """
    weights = LAYERS * sum(count * math.prod(shape) for shape, count in _LLAMA_LAYER.items())
    per_token = 6 * (weights + _LLAMA_WIDTH * _LLAMA_VOCABULARY) + 12 * LAYERS * _LLAMA_WIDTH * _LLAMA_CONTEXT
    rows = {}
    for name, options in _SETTINGS.items():
        flops = LAYERS * sum(count * gpu_flops(shape, options) for shape, count in _LLAMA_LAYER.items())
        rows[name] = {"teraflops": flops / 1e12} | {
            f"{tokens:,} tokens a device, {devices} device{'s' * (devices > 1)}": 1
            / (1 + devices * tokens * per_token / flops)
            for devices in (1, DEVICES)
            for tokens in (4096, 65536)
        }
    return rows


def gpu_flops(shape: tuple[int, int], options: dict[str, Any]) -> int:
    """From the program as it is lowered for CUDA, in which unrolled rounds are calls of one function."""
    tx, params = (
        ox.normuon(1e-3, matrices="up", rounding=None, **options),
        {"up": jax.ShapeDtypeStruct(shape, jnp.bfloat16)},
    )
    text = (
        jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params)).lower(lowering_platforms=("cuda",)).as_text()
    )
    bodies = dict(re.findall(r"func\.func \w+ @(\S+?)\((.*?)^  \}", text, re.MULTILINE | re.DOTALL))

    def count(name: str) -> int:
        dots = re.findall(r"dot_general .*: \(tensor<(\d+)x(\d+)x\w+>, tensor<\d+x(\d+)x", bodies[name])
        called = re.findall(r"call @(\S+?)\(", bodies[name])
        return sum(2 * math.prod(map(int, sizes)) for sizes in dots) + sum(map(count, called))

    return count("main")


def _compiled(tx: Any, mesh: Any, is_scanned: bool, in_backward: bool, layers: int, width: int) -> str:
    def abstract(shape: tuple[int, ...], *spec: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, P(*spec)))

    def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
        own = jax.sharding.reshard(own, P()) if mesh.explicit_axes else own
        return x + jnp.tanh(x @ own["mix"] @ own["up"]) @ own["down"], None

    def loss(params: Any, x: jax.Array) -> jax.Array:
        if is_scanned:
            return jnp.mean(jax.lax.scan(jax.checkpoint(layer), x, params)[0] ** 2)
        return jnp.mean(functools.reduce(lambda x, own: layer(x, own)[0], params, x) ** 2)

    shapes = {"mix": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    stacks = {name: abstract((layers, *shape), None, "data") for name, shape in shapes.items()}
    params = stacks if is_scanned else [{name: abstract(shape, "data") for name, shape in shapes.items()}] * layers
    state = jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        jax.eval_shape(tx.init, params),
        ox.state_shardings(tx, params),
    )
    with jax.set_mesh(mesh):
        step = ox.train_step(loss, tx, in_backward=in_backward)
        return step.lower(params, state, abstract((2 * DEVICES, width), "data")).compile().as_text()


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",") if size]


def main() -> int:
    args = study.study_parser(__doc__).parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    shares = {}
    for is_scanned in (True, False):
        for kind in (AxisType.Auto, AxisType.Explicit):
            name = f"{'scanned' if is_scanned else 'unrolled'}, {kind.name}"
            shares[name] = own = sharing(is_scanned=is_scanned, kind=kind, layers=2 if args.quick else LAYERS)
            print(f"{name}: {DEVICES * own['share']:.2f} / {DEVICES} of the products", flush=True)
    met = {
        f"{name}: at most {DEVICES * MOST_SHARE} / {DEVICES} of the products, and one layer gathered": (
            own["share"] <= MOST_SHARE and own["gathered_layers"] <= 1
        )
        for name, own in shares.items()
    }
    print(json.dumps(llama := llama_shares(), indent=1))
    study.print_verdicts(met)
    study.write_results(args, "shared_products", {"sharing": shares, "llama_8b": llama, "met": met})
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
