"""The example, on a tiny Llama in a folder."""

import codecs
import json
import re
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from examples.finetune import __main__ as command
from examples.finetune import llama, text, training
from examples.finetune.pretrained import Pretrained
from tests.data.record_llama import KINDS, RECORDED, TOKENS, write_llama

pytestmark = pytest.mark.lenient


@pytest.fixture
def model(tmp_path):
    return write_llama(tmp_path, "tied")


@pytest.fixture
def run(model, tmp_path, capsys):
    book = tmp_path / "book.txt"
    book.write_text("The café opens at nine, and closes when the cake runs out.\n" * 60, encoding="utf-8")

    def run(*options):
        status = command.main(["--model", model, "--text", str(book), "--length", "256", *map(str, options)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_computes_transformers_logits_and_loss(tmp_path, kind):
    model, expected = Pretrained(write_llama(tmp_path, kind)), json.loads(RECORDED.read_bytes())[kind]
    params = training.load_params(model)
    np.testing.assert_allclose(llama.logits(params, TOKENS, model.config)[..., ::64], expected["logits"], atol=2e-5)
    assert llama.loss(params, TOKENS, model.config) == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.slow
def test_it_learns_under_a_limit_and_resumes_exactly_but_not_as_another_run(run, tmp_path):
    folder = tmp_path / "run"
    options = ["--steps", 8, "--save-every", 4, "--rate", 1e-2, "--memory-limit", "2MiB", "--checkpoints", folder]
    status, whole, progress = run(*options)
    before, after = map(float, re.findall(r"Held-out loss.*: (\S+)", whole))
    assert (status, "8/8" in progress, "Tiles" in whole) == (0, True, True)
    assert after < before - 1
    assert int(re.search(r"Peak +([\d,]+)", whole)[1].replace(",", "")) <= 2 * 2**20

    (folder / "step_8").rename(tmp_path / "finished")
    status, resumed, _ = run(*options)
    assert (status, "Resumed at step 4." in resumed) == (0, True)
    assert resumed.splitlines()[-1] == whole.splitlines()[-1]

    status, _, error = run(*options, "--rate", 1e-3, "--seed", 1)
    assert status == 1
    assert "another --rate and --seed" in error


@pytest.mark.slow
def test_a_limit_that_is_too_small_is_refused_before_the_weights_are_read(run, monkeypatch):
    monkeypatch.delattr(Pretrained, "tensor")
    status, _, error = run("--memory-limit", "100KiB", "--clip", "history")
    assert status == 1
    assert "--memory-limit is 100.00 KiB, but the arguments alone take" in error


def test_a_name_that_the_hub_does_not_know_is_named(run, monkeypatch):
    def not_found(*_):
        raise LocalEntryNotFoundError("404")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", not_found)
    status, _, error = run("--model", "someone/SmolLM3")
    assert status == 1
    assert "'someone/SmolLM3' is not a folder, and the Hugging Face hub did not give its config.json" in error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type='llama3'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_type='linear'"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(run, model, change, message):
    config = Path(model, "config.json")
    config.write_text(json.dumps(json.loads(config.read_bytes()) | change))
    status, _, error = run()
    assert status == 1
    assert message in error


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("book.txt", b"", "The text has 0 tokens"),
        ("book.txt", b"caf\xe9 " * 999, "is not UTF-8 text"),
        ("book.txt", None, "Cannot read"),
        ("model.safetensors", None, "has no model.safetensors."),
        ("model.safetensors", b"cut short", "is damaged"),
    ],
)
def test_a_bad_file_is_named(run, tmp_path, file, content, message):
    (tmp_path / file).unlink() if content is None else (tmp_path / file).write_bytes(content)
    status, _, error = run()
    assert status == 1
    assert message in error


@pytest.mark.parametrize("raw", ["é\n".encode(), codecs.BOM_UTF8 + "é\r\n".encode(), "é\r\n".encode("utf-16")])
def test_text_reads_alike_as_windows_saves_it(tmp_path, raw):
    (tmp_path / "book.txt").write_bytes(raw)
    assert text.read(tmp_path / "book.txt") == "é\n"


def test_each_epoch_has_every_row_that_is_not_held_out_once():
    rows = text.cut(np.arange(103), length=9, held_out=2)
    first, second = ([rows.batch(step, seed=0) for step in steps] for steps in (range(8), range(8, 16)))
    for epoch in (first, second):
        assert sorted(np.concatenate([*epoch, rows.held_out]).ravel()) == list(range(100))
    assert not np.array_equal(first, second)
