"""The peers' hand-written losses are the example's, and each of the comparison's targets can be missed."""

import json

import pytest

from benchmarks.finetune import comparison, optax_trainer
from benchmarks.finetune.contenders import CLIPPED, CONTENDERS, TIGHT, UNCLIPPED
from examples.finetune import training
from examples.finetune.pretrained import Pretrained
from tests.data.record_llama import RECORDED, TOKENS, write_llama


@pytest.mark.lenient
def test_the_experts_loss_is_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(optax_trainer, "CHUNK", TOKENS.shape[1] - 1)
    model = Pretrained(write_llama(tmp_path, "tied"))
    loss = optax_trainer.expert_loss(training.load_params(model), TOKENS, model.config)
    assert loss == pytest.approx(json.loads(RECORDED.read_bytes())["tied"]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "missed"),
    [
        (UNCLIPPED, {"net_bytes": 61}, ["no clip: net memory over Optax's"]),
        (UNCLIPPED, {"seconds": 51}, ["no clip: time over Optax's", "no clip: time over PyTorch's (an aim)"]),
        (CLIPPED, {"seconds": 51}, ["a clip at 1.5 GiB: time over Optax's"]),
        (TIGHT, {"seconds": 76}, ["a clip at 1 GiB: time over Optax's"]),
        (CLIPPED, {"loss": 2.01}, ["distance of the held-out loss from Optax's"]),
    ],
)
def test_each_target_can_be_missed(name, change, missed):
    results = {}
    for each, contender in CONTENDERS.items():
        figure = 50 if contender.framework == "optaxext" else 100
        results[each] = {"net_bytes": figure, "seconds": figure, "loss": 2.0}
    parts = {"contenders": results, "export": {"full": {"largest_difference": 1e-4}}}
    assert all(comparison.verdicts(parts).values())
    results[name] |= change
    verdicts = comparison.verdicts(parts)
    assert [target.rsplit(": ", 1)[0] for target, is_met in verdicts.items() if not is_met] == missed
