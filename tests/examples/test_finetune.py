"""The example, on a tiny Llama in a folder."""

import json
import re
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import load_file

from examples.finetune import data, generate, llama, lora, training
from examples.finetune.chat import Chat
from examples.finetune.pretrained import Pretrained
from tests.data.record_llama import KINDS, RECORDED, TOKENS, write_llama

pytestmark = pytest.mark.lenient


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_computes_transformers_logits_and_loss(tmp_path, kind):
    model, expected = Pretrained(write_llama(tmp_path, kind)), json.loads(RECORDED.read_bytes())[kind]
    params = training.load_params(model)
    np.testing.assert_allclose(llama.logits(params, TOKENS, model.config)[..., ::64], expected["logits"], atol=2e-5)
    loss, _ = training.loss_and_accuracy(params, None, data.Batch(TOKENS, TOKENS >= 0), model.config)
    assert loss == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_has_transformers_tensors_with_the_adapters_added(tmp_path, kind):
    model, output = Pretrained(write_llama(tmp_path, kind)), tmp_path / "output"
    expected = {}
    for file in tmp_path.glob("*.safetensors"):
        expected |= {name: tensor.astype(np.float32) for name, tensor in load_file(file).items()}
    expected["model.layers.2.mlp.up_proj.weight"] += 1.5
    adapter = {"a": np.full((3, 1, 32), 3.0), "b": np.zeros((3, 48, 1))}
    adapter["b"][2] = 0.5
    adapted = lora.attach({"up_proj": adapter}, training.load_params(model))
    output.mkdir()
    model.export(lora.merge(adapted), output)

    np.testing.assert_equal(load_file(output / "model.safetensors"), expected)
    assert json.loads((output / "config.json").read_bytes())["dtype"] == "float32"
    reloaded = llama.logits(training.load_params(Pretrained(str(output))), TOKENS, model.config)
    np.testing.assert_allclose(reloaded, llama.logits(adapted, TOKENS, model.config), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--lora", 8, "--rate", 2e-2), ("--batches", "bucketed", "--rate", 1e-2)])
def test_it_learns_an_answer_and_exports_a_model_that_gives_it(run, tmp_path, options):
    file, output = tmp_path / "chat.jsonl", tmp_path / "output"
    lines = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "Tea."}] for n in range(40)]
    file.write_text("".join(json.dumps({"messages": line}) + "\n" for line in lines))
    status, printed, _ = run("--text", file, "--steps", 60, "--prompt", "77?", "--output", output, *options)
    assert status == 0
    assert "Answer after 0 steps: Tea." not in printed
    assert "Answer after 60 steps: Tea.\n" in printed
    assert re.search(r"step 60/60  loss \S+  accuracy 100.0%  gradient norm \d\S+  rate \d", printed)

    exported = Pretrained(str(output))
    assert generate.answer(training.load_params(exported), exported.config, Chat(exported), "77?", 9) == "Tea."
    status, _, error = run("--output", output)
    assert (status, "already holds files" in error) == (1, True)


@pytest.mark.slow
def test_it_learns_under_a_limit_and_resumes_exactly_but_not_as_another_run(run, tmp_path):
    folder = tmp_path / "run"
    options = ["--steps", 8, "--save-every", 4, "--rate", 1e-2, "--memory-limit", "1MiB", "--checkpoints", folder]
    status, whole, _ = run(*options)
    before, after = map(float, re.findall(r"Held-out loss.*: (\S+),", whole))
    assert (status, "step 8/8" in whole, "Tiles" in whole) == (0, True, True)
    assert after < before - 1
    assert int(re.search(r"Peak +([\d,]+)", whole)[1].replace(",", "")) <= 2**20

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
        ("book.txt", bytes(range(256)) * 9, "is not text"),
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
