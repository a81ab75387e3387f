"""Checkpoints in emulated buckets, behind a proxy that injects faults."""

import collections
import json
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optaxext as ox
from optaxext.checkpoint import Checkpointer, _buckets, _leases, _storage
from optaxext.checkpoint._folder import checked_folder
from tests.checkpoint import emulators
from tests.checkpoint import proxy as proxies
from tests.checkpoint.kill_saves import leftovers
from tests.checkpoint.tools import abstract, assert_identical, files_in, finish, python, saved, scrambled
from tests.data.record_checkpoint import fresh_run, odd_leaves, trained_run

pytestmark = pytest.mark.slow


def tree_at(step):
    return {"frozen": np.arange(5000.0), "head": np.random.default_rng(step).random(500)}


@pytest.fixture(scope="module", params=emulators.SCHEMES)
def server(request):
    with emulators.running(request.param) as url:
        yield request.param, url


@pytest.fixture
def proxy(server):
    with proxies.in_front_of(server[1]) as own, emulators.pointed_at(own.url):
        yield own


@pytest.fixture
def url(server, proxy):
    return f"{server[0]}://{emulators.BUCKET}/{secrets.token_hex(4)}/run"


def objects(url):
    return sorted(checked_folder(url).place.files())


@pytest.mark.parametrize("incremental", [False, True])
def test_due_steps_are_kept_through_paged_listings_and_each_appears_by_its_last_write(url, proxy, incremental):
    proxy.page_size = 2
    with Checkpointer(epath.Path(url), save_interval=2, max_checkpoints=2, incremental=incremental) as checkpointer:
        assert checkpointer.steps() == []
        assert [step for step in range(7) if checkpointer.save(step, tree_at(step))] == [0, 2, 4, 6]
        checkpointer.pin(4)
        checkpointer.save(8, tree_at(8))
        checkpointer.save(10, tree_at(10))
    writes = [own.target for own in proxy.requests if own.writes("")]
    assert "step_10/optaxext.json" in writes[-1]
    assert sum("step_10/optaxext.json" in target for target in writes) == 1
    assert any("pageToken" in own.target or "continuation-token" in own.target for own in proxy.requests)
    assert checkpointer.steps() == [4, 8, 10]
    for step in (4, 10):
        assert_identical(checkpointer.restore(tree_at(99), step=step), tree_at(step))
    assert leftovers(url) == {f"{url}/step_4.pinned"}
    # The frozen array, and the head of each of the three steps.
    assert sum(file.name == ".zarray" for file in objects(url)) == (4 if incremental else 0)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_rollback_sets_the_abandoned_steps_aside_and_nan_never_evicts_the_last_sound_step(url, incremental):
    with Checkpointer(url, max_checkpoints=2, incremental=incremental) as checkpointer:
        for step in range(1, 5):
            checkpointer.save(step, tree_at(step) | ({"frozen": np.full(5000, np.nan)} if step > 1 else {}))
    assert checkpointer.steps() == [1, 3, 4]
    with Checkpointer(url, max_checkpoints=2, incremental=incremental) as checkpointer:
        checkpointer.restore(tree_at(0), step=1)
        checkpointer.save(3, tree_at(30))
    assert checkpointer.steps() == [1, 3]
    assert_identical(Checkpointer(url).restore(tree_at(0)), tree_at(30))
    for step in (3, 4):
        abandoned = Checkpointer(f"{url}/set_aside_1").restore(tree_at(0), step=step)
        assert_identical(abandoned["head"], tree_at(step)["head"])


def test_a_sharded_run_restores_into_other_shardings_and_a_changed_optimizer(url):
    def split(devices, *spec):
        return NamedSharding(Mesh(jax.devices()[:devices], "x"), PartitionSpec(*spec))

    params = {"w": jax.device_put(np.arange(128, dtype=np.float32).reshape(8, 16), split(8, "x"))}
    state = scrambled(optax.adam(0.1).init(params))
    checkpointer = saved(f"{url}/é [1] 100%#?", [params, state])
    like = {"w": jax.ShapeDtypeStruct((8, 16), np.float32, sharding=split(2, None, "x"))}
    restored, wrapped = checkpointer.restore([like, ox.accumulate(optax.adam(0.1), 2).init(params)])
    assert restored["w"].sharding == like["w"].sharding
    assert_identical([restored, wrapped.inner], [params, state])


def test_deleting_an_array_spares_those_whose_names_start_alike(url):
    arrays = [np.full(2, index) for index in range(11)]
    saved(url, arrays, incremental=True)
    arrays[1] = np.zeros(3)
    assert_identical(saved(url, arrays, 1, incremental=True, max_checkpoints=1).restore(arrays), arrays)
    assert not leftovers(url)


def test_compression_shrinks_the_objects(url):
    tree = np.arange(2**16, dtype=np.int32) % 7
    sizes = []
    for compress in (True, False):
        saved(f"{url}/{compress}", tree, compress=compress)
        sizes.append(sum(len(file.read()) for file in objects(f"{url}/{compress}")))
    assert sizes[0] < tree.nbytes / 10 < tree.nbytes < sizes[1]


@pytest.mark.lenient
def test_a_released_folder_that_was_uploaded_opens_and_goes_on(url):
    committed, root = Path(__file__).parents[1] / "data" / "checkpoint_v1", checked_folder(url).place
    for path in files_in(committed):
        (root / path.relative_to(committed).as_posix()).write(path.read_bytes())
    assert_identical(Checkpointer(url).restore(abstract(fresh_run()), step=1), trained_run())
    checkpointer = saved(url, odd_leaves(), 4, max_checkpoints=1, incremental=True)
    assert_identical(checkpointer.restore(odd_leaves()), odd_leaves())
    assert leftovers(url) == {f"{url}/.gitattributes"}


def test_a_damaged_object_is_named(url):
    checkpointer = saved(url, tree_at(0), incremental=True)
    chunk = next(file for file in objects(url) if file.path.endswith("a1/0"))
    chunk.write(chunk.read()[:-1])
    with pytest.raises(ValueError, match=f'altered or truncated: {chunk}, which holds "head"'):
        checkpointer.restore(tree_at(9))


@pytest.mark.parametrize(("when", "status"), [("before", 429), ("before", 503), ("after", 500)])
def test_throttling_and_lost_answers_are_retried(url, proxy, when, status):
    tries = collections.Counter()

    def once(request):
        kind = next((kind for kind in ("optaxext.json", "manifest.ocdbt", "/d/") if request.writes(kind)), None)
        tries[kind] += 1
        return status if kind and tries[kind] == 1 else None

    setattr(proxy, when, once)
    assert_identical(saved(url, tree_at(0)).restore(tree_at(9)), tree_at(0))
    assert tries["optaxext.json"] == 2
    assert tries["/d/"] >= 2


@pytest.mark.parametrize("refused", ["lease-", "/d/", "optaxext.json"])
def test_a_refused_write_fails_the_save_and_harms_nothing(url, proxy, refused):
    checkpointer, before = saved(url, tree_at(0), max_checkpoints=1), objects(url)
    proxy.before = lambda request: 403 if request.writes(refused) else None
    with pytest.raises(OSError, match=r"(?s)Step 1000 was not saved.*AccessDenied"), checkpointer:
        checkpointer.save(1000, tree_at(1))
    assert objects(url) == before
    assert_identical(checkpointer.restore(tree_at(9)), tree_at(0))


def test_a_refused_listing_is_not_an_empty_folder_and_a_refused_read_deletes_nothing(url, proxy, caplog):
    checkpointer = saved(url, tree_at(0), incremental=True)
    proxy.before = lambda request: 403 if "prefix=" in request.target else None
    with pytest.raises(OSError, match="AccessDenied"):
        checkpointer.steps()
    proxy.before = lambda request: 403 if "step_0/optaxext.json" in request.target else None
    saved(url, 1, 1)
    proxy.before = lambda request: 403 if request.method == "DELETE" else None
    assert_identical(saved(url, 2, 2, max_checkpoints=1).restore(tree_at(9), step=0), tree_at(0))
    assert "were not deleted" in caplog.text


def test_a_bucket_that_does_not_exist_fails_the_first_save(url):
    with pytest.raises(OSError, match="or its bucket does not exist"):
        Checkpointer(url.replace(emulators.BUCKET, "typo")).save(0, tree_at(0))


only_s3, only_gs = (pytest.mark.parametrize("server", [scheme], indirect=True) for scheme in ("s3", "gs"))


def test_a_save_in_many_batches_writes_no_index_twice_and_a_refused_batch_leaves_nothing(url, proxy, monkeypatch):
    monkeypatch.setattr(_storage, "_FILE_BYTES", 2048)
    checkpointer = saved(url, tree_at(0))
    indices = [own.target for own in proxy.requests if own.writes("manifest.ocdbt")]
    assert len(indices) == len(set(indices)) > 20
    before = objects(url)
    proxy.before = lambda request: 403 if request.writes("process_0_3/") else None
    with pytest.raises(OSError, match="AccessDenied"), checkpointer:
        checkpointer.save(1000, tree_at(1))
    assert objects(url) == before
    assert_identical(checkpointer.restore(tree_at(9)), tree_at(0))


def test_a_refusal_is_a_permission_error(url, proxy):
    proxy.before = lambda request: 403
    with pytest.raises(PermissionError, match="AccessDenied"):
        Checkpointer(url).steps()


@only_s3
def test_arrays_go_to_the_region_that_s3fs_was_redirected_to_despite_a_trailing_slash(url, proxy, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, f"{proxy.url}/")
    proxy.region = "eu-west-1"
    assert_identical(saved(url, tree_at(0)).restore(tree_at(9)), tree_at(0))
    assert all(own.signature for own in proxy.requests)
    assert not any(own.target.startswith("//") for own in proxy.requests)


@only_s3
def test_arrays_go_to_a_virtual_host_if_s3fs_uses_one(url, proxy, monkeypatch, tmp_path):
    # curl takes any name under localhost for loopback by itself, and Python must be told to.
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *rest, own=socket.getaddrinfo, **named: own("127.0.0.1", *rest, **named)
    )
    (tmp_path / "config").write_text("[default]\ns3 =\n    addressing_style = virtual\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, f"http://localhost:{proxy.server_port}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "*")
    assert_identical(saved(url, tree_at(0)).restore(tree_at(9)), tree_at(0))
    assert {own.host for own in proxy.requests} == {f"{emulators.BUCKET}.localhost:{proxy.server_port}"}


@only_s3
def test_a_large_object_is_read_again_if_the_connection_breaks(url, proxy):
    file, data, cuts = checked_folder(url).place / "large", os.urandom(51 * 2**20), [True]
    file.write(data)
    proxy.cuts_short = lambda request: request.method == "GET" and bool(cuts) and cuts.pop()
    assert file.read() == data
    assert not cuts
    file.delete_file()


@only_gs
@pytest.mark.parametrize("incremental", [False, True])
def test_retention_leaves_no_empty_folder_in_a_hierarchical_bucket(url, proxy, incremental):
    proxy.folders = set()
    for step in range(3):
        checkpointer = saved(url, tree_at(step), step, max_checkpoints=1, incremental=incremental)
    names = [file.path.partition("/")[2] for file in objects(url)]
    assert proxy.folders == {name[: at + 1] for name in names for at, letter in enumerate(name) if letter == "/"}
    assert_identical(checkpointer.restore(tree_at(9)), tree_at(2))


@only_gs
@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
@pytest.mark.parametrize("variable", ["GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"])
def test_credentials_that_tensorstore_cannot_read_are_refused_at_once(
    url, monkeypatch, tmp_path, caplog, kind, variable
):
    file = tmp_path / "application_default_credentials.json"
    file.write_text(json.dumps({"type": kind}))
    monkeypatch.setenv(variable, str(tmp_path if variable == "CLOUDSDK_CONFIG" else file))
    monkeypatch.setattr(_buckets, "_is_google_machine", lambda: False)
    with pytest.raises(ValueError, match=f'"{kind}", which TensorStore cannot use'):
        Checkpointer(url)
    monkeypatch.setattr(_buckets, "_is_google_machine", lambda: True)
    Checkpointer(url)
    assert "this machine's service account" in caplog.text
    file.write_text(json.dumps({"type": "service_account"}))
    monkeypatch.setattr(_buckets, "_is_google_machine", lambda: False)
    assert Checkpointer(url).steps() == []


@only_s3
def test_a_stalled_upload_is_tried_again(url, proxy, monkeypatch):
    monkeypatch.setenv("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "1")
    _, release = hold(proxy, "/d/")
    finish(python("-c", SAVE, url))
    uploads = [own.target for own in proxy.requests if own.writes("/d/")]
    release.set()
    assert uploads.count(uploads[0]) > 1


def hold(proxy, text):
    """Holds the first write of such an object, until the second event is set."""
    reached, release = threading.Event(), threading.Event()

    def before(request):
        if request.writes(text) and not reached.is_set():
            reached.set()
            release.wait(60)

    proxy.before = before
    return reached, release


def test_a_job_keeps_the_arrays_it_builds_on_while_another_evicts_their_step(url, proxy):
    slow = saved(url, tree_at(0), incremental=True)
    reached, release = hold(proxy, "step_3000/optaxext.json")
    slow.restore(tree_at(9))
    slow.save(3000, tree_at(3))
    assert reached.wait(60)
    assert saved(url, np.ones(3), 1000, max_checkpoints=1).steps() == [1000]
    release.set()
    assert_identical(slow.restore(tree_at(9)), tree_at(3))
    assert not leftovers(url)


SAVE = "import sys, numpy, optaxext as ox; ox.checkpoint.Checkpointer(sys.argv[1]).save(1000, numpy.arange(5000.0))"


def test_a_job_killed_in_mid_upload_on_another_machine_blocks_nobody_and_is_cleared_up(url, proxy, monkeypatch):
    reached, release = hold(proxy, "manifest.ocdbt")
    with python("-c", SAVE, url) as child:
        is_uploading = reached.wait(120)
        child.kill()
    release.set()
    assert is_uploading
    monkeypatch.setattr(_leases, "_machine", lambda: "0" * 16)
    assert_identical(saved(url, tree_at(1), 1000).restore(tree_at(9)), tree_at(1))
    assert any("lease-" in name for name in leftovers(url))
    monkeypatch.setattr(_leases, "EXPIRY_SECONDS", 0.5)
    time.sleep(1.5)  # S3 gives times in whole seconds
    saved(url, tree_at(2), 2000)
    assert not leftovers(url)


def test_a_save_is_finished_when_the_script_ends_without_waiting(url):
    finish(python("-c", SAVE, url))
    assert_identical(Checkpointer(url).restore(np.zeros(5000)), np.arange(5000.0))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("scheme", emulators.SCHEMES)
def test_killed_saves_leave_every_finished_step_whole(scheme):
    (output,) = finish(python("-m", "tests.checkpoint.kill_saves", "--kills", 3, "--emulator", scheme))
    assert "3 kills" in output


@pytest.mark.parametrize(("scheme", "client", "extra"), [("gs", "gcsfs", "gcs"), ("s3", "s3fs", "s3")])
def test_a_missing_client_names_its_extra(monkeypatch, scheme, client, extra):
    monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(ImportError, match=rf"optaxext\[{extra}\]"):
        Checkpointer(f"{scheme}://bucket/run")


@pytest.mark.parametrize("directory", ["gs://", "s3:///run", "gs://bucket/../other", Path("gs://bucket/run")])
def test_a_malformed_url_is_refused_before_any_client_is_made(monkeypatch, directory):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ValueError, match="directory"):
        Checkpointer(directory)
