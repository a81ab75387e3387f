"""The whole command, on a narrower model."""

import contextlib
import functools
import io
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import optaxext as ox
from optaxext.demo import _cli, _run, _terminal, data, model, training
from tests.demo import record_run

pytestmark = [pytest.mark.slow, pytest.mark.lenient]  # for optax.adam

STEPS = ["--steps", "120", "--json"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def results(self):
        assert self.status == 0, self.err
        return json.loads(self.out.splitlines()[-1])


def demo(*args):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = _cli.main(list(map(str, args)))
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def assert_refused(outcome, reason):
    assert outcome.status in (1, 2)
    assert outcome.out == ""
    assert len(outcome.err.splitlines()) == 1
    assert outcome.err.startswith("error: ")
    assert reason in outcome.err


def at_step(monkeypatch, when, act):
    batch = data.Corpus.batch

    def acting(corpus, step, **options):
        if step == when:
            act()
        return batch(corpus, step, **options)

    monkeypatch.setattr(data.Corpus, "batch", acting)


@pytest.fixture(autouse=True, scope="module")
def narrow_model_compiled_once():
    build, built = ox.config.build, {}

    def build_once(config, axes=None):
        if (key := (json.dumps(config), repr(axes))) not in built:
            built[key] = build(config, axes=axes)
        return built[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_run, "init_model", functools.partial(model.init_model, record_run.SIZE))
        patch.setattr(ox.config, "build", build_once)
        patch.setattr(training, "make_train_step", functools.cache(training.make_train_step))
        yield


@pytest.fixture(scope="module")
def straight():
    return demo(*STEPS)


@pytest.fixture(scope="module")
def saved_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    assert demo("--steps", 13, "--checkpoint", folder).status == 0
    return folder


@pytest.fixture
def stopped_at_13(saved_folder, tmp_path):
    return shutil.copytree(saved_folder, tmp_path / "run")


def test_a_short_run_learns_and_reports(straight):
    results = straight.results
    assert results["initial_loss"] > 5.5 > 4 > results["final_loss"]
    assert results["metrics"]["accumulate/batches"] == 120
    assert results["metrics"]["accumulate/stepped"] == 1
    assert results["state_bytes"] < results["adamw_state_bytes"]
    assert results["step_bytes"] > 4 * results["parameters"] + results["accumulator_bytes"]
    assert results["adamw_step_bytes"] > 4 * results["parameters"] + results["adamw_state_bytes"]
    assert f"A step's memory: {results['step_bytes']:,} bytes" in straight.out
    assert results["accumulator_bytes"] == pytest.approx(4 * results["parameters"], rel=0.02)
    assert all(word in straight.err for word in ("120/120", "loss", "rate default", "embed", "window"))
    assert all(word in straight.out for word in ("Held-out loss", "AdamW", "Sample"))


def test_the_default_schedule_ends_with_the_run(straight):
    metrics = straight.results["metrics"]
    assert metrics["learning_rate/default"] == pytest.approx(0.1 * 2e-2 * metrics["accumulate/window"] ** 0.5)


# The held-out loss that each release reported for the run that it stored.
@pytest.mark.parametrize(("release", "loss"), [("2a3bd98", 5.573591), ("d8cdbe4", 3.561579), ("321ffe8", 3.379183)])
def test_a_run_that_a_release_stored_opens_with_its_loss_and_trains_on(tmp_path, release, loss):
    folder = shutil.copytree(Path(__file__).with_name("released") / release, tmp_path / "run")
    (tmp_path / "book.txt").write_text(record_run.TEXT, encoding="utf-8")
    command = ["--data", tmp_path / "book.txt", "--checkpoint", folder, "--json", "--steps"]
    opened = demo(*command, record_run.STEPS).results
    assert (opened["resumed_from"], opened["final_loss"]) == (record_run.STEPS, pytest.approx(loss, abs=0.01))
    assert demo(*command, 120).results["final_loss"] < loss - 0.5


def test_a_resumed_run_keeps_its_config_when_the_default_has_changed(straight, stopped_at_13, monkeypatch):
    monkeypatch.setattr(_cli, "_DEFAULT_CONFIG", _cli._find_config("t5"))
    assert demo(*STEPS, "--checkpoint", stopped_at_13).results == straight.results | {"resumed_from": 13}


def test_a_run_too_short_to_close_a_window_still_takes_a_step():
    results = demo("--steps", 2, "--json").results
    assert results["metrics"]["accumulate/steps"] == 1
    assert results["final_loss"] < results["initial_loss"]


def test_a_config_file_and_overrides_make_the_optimizer_and_the_last_override_wins(tmp_path):
    (tmp_path / "mine.json").write_text('{"optimizer": "adam", "learning_rate": 1}')
    overrides = ["learning_rate=2", "--set", "optimizer=sgd", "--set=learning_rate=3", "learning_rate=0.25"]
    results = demo("--config", tmp_path / "mine.json", *overrides, "--steps", 5, "--json").results
    assert results["metrics"] == {"learning_rate/default": 0.25}
    assert results["state_bytes"] < 100
    assert results["final_loss"] < results["initial_loss"]


@pytest.mark.parametrize("name", ["default", "by_steps", "pretrain", "finetune.toml", "T5"])
def test_a_starter_config_is_found_by_name_and_fits_the_model(name):
    tx = ox.config.build(ox.config.load(_cli._find_config(name)))
    assert ox.describe(tx, _run.init_model()[1]).state_bytes > 0


def test_ctrl_c_saves_and_the_same_command_reaches_the_same_result(straight, tmp_path, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    at_step(monkeypatch, 16, lambda: signal.raise_signal(signal.SIGINT))
    stopped = demo(*STEPS, "--checkpoint", tmp_path)
    assert stopped.status == 130
    assert "Step 17 is saved" in stopped.err
    assert signal.getsignal(signal.SIGINT) is handler
    assert demo(*STEPS, "--checkpoint", tmp_path).results == straight.results | {"resumed_from": 17}


def test_a_run_that_dies_resumes_from_its_last_periodic_save(straight, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        at_step(patch, 110, lambda: sys.exit(137))
        assert demo(*STEPS, "--checkpoint", tmp_path).status == 137
    assert demo(*STEPS, "--checkpoint", tmp_path).results == straight.results | {"resumed_from": 100}


def test_a_finished_run_goes_on_to_more_steps_as_if_it_had_never_stopped(straight, stopped_at_13):
    assert demo(*STEPS, "--checkpoint", stopped_at_13).results == straight.results | {"resumed_from": 13}


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["--seed", 1], "different seed"),
        (["--data", __file__], "different data"),
        (["learning_rate=1e-3"], "different config"),
        (["--config", "t5"], "different config"),
        (["schedule.total_steps=2000"], "different schedule length"),
        (["--steps", 12], "past --steps 12"),
    ],
)
def test_the_folder_of_another_run_is_refused_and_left_alone(stopped_at_13, args, reason):
    def contents():
        return {path: path.read_bytes() for path in stopped_at_13.rglob("*") if path.is_file()}

    before = contents()
    assert_refused(demo("--checkpoint", stopped_at_13, *args), reason)
    assert contents() == before


def test_checkpoints_of_unknown_origin_are_refused(stopped_at_13):
    (stopped_at_13 / "demo-run.json").unlink()
    assert_refused(demo("--checkpoint", stopped_at_13), "no valid demo-run.json")


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["--data", "missing\n.txt"], "No such file"),
        (["--data", "empty.txt"], "is empty"),
        (["--data", "short.txt"], "too short, at 5 bytes"),
        (["--data", "."], "is a folder"),
        (["--data", ""], "is empty"),
        (["short.txt"], "after --data"),
        (["--steps", "0"], "--steps"),
        (["--steps", "1e3"], "whole number"),
        (["--seed", "-1"], "--seed"),
        (["--stpes", "5"], "see --help"),
        (["--config", "pretrian"], "pretrain"),
        (["--config", "."], "is not a file"),
        (["--config", "broken.yaml"], "broken.yaml"),
        (["learning_rat=1"], "learning_rate"),
        (["--set", "learning_rate=fast"], "fast"),
        (["groups.embed.select=embeding/**"], "embed/embedding"),
        (["--config", "t5", "optimizer=polyak_sgd", "schedule=null", "learning_rate=null"], "value"),
        (["--checkpoint", "short.txt"], "is a file"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, args, reason):
    monkeypatch.chdir(tmp_path)
    for name, text in {"empty.txt": "", "short.txt": "hello", "broken.yaml": "groups: [\n  a: b\n"}.items():
        (tmp_path / name).write_text(text)
    assert_refused(demo(*args), reason)


def test_an_unreadable_file_gets_one_line(monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    # File modes do not stop root, who runs the tests in most containers.
    monkeypatch.setattr(data, "open", refuse, raising=False)
    assert_refused(demo("--data", __file__), "Permission denied")


def test_the_module_runs_as_a_command_from_any_folder(tmp_path):
    command = [sys.executable, "-m", "optaxext.demo", "--data", "missing.txt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert_refused(Outcome(done.returncode, done.stdout, done.stderr), "missing.txt")


@example("\x1b[2J\x07\r\x9b\u202e\udc80 é 文", "utf-8")
@example("é 文", "ascii")
@given(st.text(), st.sampled_from(["ascii", "cp1252", "utf-8"]))
def test_any_text_prints_on_any_terminal_without_control_characters(text, encoding):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding, newline="\n")
    with contextlib.redirect_stdout(terminal):
        _terminal.say(f"<{text}>")
    shown = terminal.buffer.getvalue().decode(encoding)
    assert len(shown) == len(text) + 3
    assert shown.replace("\n", "").isprintable()


def test_an_nnx_that_does_not_import_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    status, _, err = demo("--steps", 1)
    assert status == 1
    assert "NNX" in err
    assert "Upgrade Flax" in err
