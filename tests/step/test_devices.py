"""What `memory_limit` goes by: the free memory, on every host, and the arguments' shardings."""

import json
import pickle
import types

import jax
import jax.numpy as jnp
import optax
import psutil
import pytest

import optaxext as ox
from optaxext._step import devices
from optaxext._step.refusal import MemoryLimitError
from tests.checkpoint.test_distributed import free_port
from tests.checkpoint.tools import finish, python
from tests.step.tools import batches, scanned_loss, weights

GIB, SGD = 2**30, optax.sgd(0.1)
ABSTRACT = jax.ShapeDtypeStruct((4, 256), jnp.float32)
TOKENS = batches(1)[0][0]


def limit_of(setting, *arguments):
    return ox.train_step(jnp.sum, SGD, memory_limit=setting).limit_bytes(*arguments)


def auto_mesh(size):
    return jax.make_mesh((size,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A machine of 60 GiB with 16 available. The result writes files of its cgroups."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=60 * GIB, available=16 * GIB))
    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_CGROUP_ROOT", tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def test_cpu_devices_share_what_is_available_and_a_step_may_use_its_arguments_memory(host):
    split = jax.NamedSharding(auto_mesh(4), jax.P("data"))
    assert limit_of("device", ABSTRACT) == 16 * GIB
    assert limit_of("25%", ABSTRACT) == 4 * GIB
    assert limit_of("device", ABSTRACT.update(sharding=split)) == 4 * GIB
    assert limit_of("device", jax.device_put(jnp.ones((4, 256)), split)) == 4 * GIB + 1024


CONTAINERS = {
    "version 2": {"own": "0::/", "memory.max": 8 * GIB, "memory.current": 3 * GIB},
    "a parent's limit": {
        "own": "0::/job/task",
        "job/task/memory.max": "max",
        "job/task/memory.current": GIB,
        "job/memory.max": 8 * GIB,
        "job/memory.current": 7 * GIB,
        "job/memory.stat": f"anon {3 * GIB}\ninactive_file {4 * GIB}",
    },
    "version 1": {
        "own": "5:cpu,cpuacct:/other\n4:memory:/docker/seen-from-the-host",
        "memory/memory.limit_in_bytes": 6 * GIB,
        "memory/memory.usage_in_bytes": 2 * GIB,
        "memory/memory.stat": f"total_inactive_file {GIB}",
    },
}


@pytest.mark.parametrize("files", CONTAINERS.values(), ids=CONTAINERS)
def test_a_containers_limit_counts(host, files):
    host(files)
    assert limit_of("device", ABSTRACT) == 5 * GIB


def test_an_accelerator_has_what_others_do_not_use(monkeypatch):
    def chip(statistics):
        return types.SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: statistics)

    chips = [chip({"bytes_limit": 60 * GIB, "bytes_in_use": used * GIB}) for used in (40, 45)]
    monkeypatch.setattr(devices, "_devices", lambda leaves: chips)
    assert limit_of("device", ABSTRACT) == 15 * GIB
    assert limit_of("device", jnp.ones(256)) == 15 * GIB + 1024
    chips.append(chip(None))
    with pytest.raises(ValueError, match='Pass a size, such as "24GiB"'):
        limit_of("90%", ABSTRACT)


@pytest.mark.parametrize("setting", ["0%", "101%", "-5%", "%"])
def test_a_share_that_cannot_be_is_refused(setting):
    with pytest.raises(ValueError, match=r'memory_limit must be.*"90%"'):
        ox.train_step(jnp.sum, SGD, memory_limit=setting)


def test_a_refusal_carries_a_limit_that_is_met_and_planning_needs_no_transfer():
    def loss(kernel, x):
        return jnp.mean(jnp.tanh(x @ kernel) ** 2)

    arguments = jnp.ones((16, 64)), SGD.init(()), jnp.ones((256, 16))
    with jax.transfer_guard("disallow"):
        with pytest.raises(MemoryLimitError) as caught:
            ox.train_step(loss, SGD, memory_limit=1024)(*arguments)
        step = ox.train_step(loss, SGD, memory_limit=caught.value.least_bytes)
        assert ox.describe_step(step, *arguments).peak_bytes <= caught.value.least_bytes
        results = jax.block_until_ready(step(*arguments))
        step(*results[:2], arguments[2])
    assert "arguments alone take" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).least_bytes == caught.value.least_bytes


@pytest.mark.parametrize("spec", [jax.P(), jax.P("data")])
def test_a_limit_under_another_jit_is_refused_where_shardings_are_unknown(spec):
    tokens = jax.device_put(TOKENS, jax.NamedSharding(auto_mesh(4), spec))
    step = ox.train_step(scanned_loss, SGD, memory_limit="1GiB")
    with pytest.raises(ValueError, match=r"under another jit on a mesh with Auto axes.*Call it directly"):
        jax.jit(step).trace(weights(), SGD.init(()), tokens)


def test_a_loss_may_close_over_a_mutable_array():
    calls = jax.new_ref(jnp.zeros(()))

    def loss(w):
        calls[...] += 1
        return jnp.sum(w)

    step = ox.train_step(loss, SGD)
    assert ox.describe_step(step, jnp.ones(4), SGD.init(())).param_bytes == 16
    assert step(jnp.ones(4), SGD.init(()))[0].tolist() == pytest.approx([0.9] * 4)
    assert calls[...] == 1


@pytest.mark.slow
def test_two_hosts_with_other_hash_seeds_and_free_memory_choose_one_plan_and_train(monkeypatch):
    port, processes = free_port(), []
    for index in range(2):
        monkeypatch.setenv("PYTHONHASHSEED", str(index + 1))
        processes.append(python("-m", "tests.step.two_hosts", port, index))
    first, second = (json.loads(own.partition("report: ")[2].partition("\n")[0]) for own in finish(*processes))
    assert first.pop("hash") != second.pop("hash")
    # Alone, the second host would run the plain step.
    assert first["peak"] <= first.pop("free") < first["plain_peak"] < second.pop("free")
    assert first == second
    assert first["losses"] == pytest.approx(first["plain_losses"], rel=1e-4)
    assert first["losses"][-1] < first["losses"][0]
