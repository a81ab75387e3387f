"""What the example learns from a file, and how it fills its batches."""

import codecs
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.finetune import data, training
from examples.finetune.chat import Chat
from examples.finetune.pretrained import Pretrained

pytestmark = pytest.mark.lenient


def conversation(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]}


def test_only_the_answers_and_their_ends_are_learned(model):
    chat = Chat(Pretrained(model))
    tokens, is_learned = chat.encode_conversation(conversation("Café?", "Oui.", "Oui.", "Thé", "Bye")["messages"])
    # The tokenizer puts a space before a text.
    assert chat.tokenizer.decode(tokens) == " <user>Café?~<assistant>Oui.~<user>Oui.~<assistant>Thé~<user>Bye~"
    assert chat.tokenizer.decode(tokens[is_learned]) == "Oui.~Thé~"
    assert chat.tokenizer.decode(chat.encode_prompt("Café?")) == " <user>Café?~<assistant>"


@pytest.mark.parametrize("make_batches", [data.pack, data.bucket])
@given(sizes=st.lists(st.integers(2, 301), min_size=1, max_size=12))
def test_batches_hold_each_learned_token_once_and_no_more_than_the_length(make_batches, sizes):
    pieces = np.split(np.arange(1, sum(sizes) + 1), np.cumsum(sizes)[:-1])
    batches = make_batches([data.Example(piece, piece > piece[0]) for piece in pieces], 300)
    learned = np.concatenate([batch.tokens[batch.is_learned] for batch in batches])
    assert sorted(learned) == [token for piece in pieces for token in piece[1:]]
    assert {batch.tokens[:, 1:].size for batch in batches} == {300}


@pytest.mark.parametrize("make_batches", [data.pack, data.bucket])
def test_an_example_has_the_same_loss_in_a_batch_as_alone(model, make_batches):
    pretrained, rng = Pretrained(model), np.random.default_rng(0)
    loss = jax.jit(lambda batch: training.loss_and_accuracy(params, None, batch, pretrained.config)[0])
    params = training.load_params(pretrained)
    examples = [data.Example(rng.integers(256, size=40), np.arange(40) >= first) for first in (1, 9, 30)]
    alone = [loss(data.Batch(tokens[None], is_learned[None])) for tokens, is_learned in examples]
    (batch,) = make_batches(examples, 256)
    assert loss(batch) == pytest.approx(np.average(alone, weights=[39, 31, 10]), rel=1e-5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "Write one JSON object on each line"),
        ("[1, 2]", 'expected {"messages"'),
        ('{"text": null}', 'expected {"messages"'),
        ('{"text": "\\ud83d"}', "surrogates"),
        ('{"messages": [{"role": "human", "content": "Hi"}]}', "message 1 needs"),
        ('{"messages": []}', "needs a prompt"),
        (json.dumps(conversation("Hi", None)), "message 2 needs"),
        (json.dumps(conversation("Hi")), 'an "assistant" message'),
        (json.dumps(conversation("Hi", "o" * 300)), "raise --length"),
    ],
)
def test_a_malformed_line_is_named_by_its_number(run, tmp_path, line, message):
    file = tmp_path / "chat.jsonl"
    file.write_text(json.dumps(conversation("Hi\u2028", "Ho"), ensure_ascii=False) + f"\n\n{line}\n", encoding="utf-8")
    status, _, error = run("--text", file)
    assert status == 1
    assert "chat.jsonl, line 3: " in error
    assert message in error


@pytest.mark.parametrize("raw", ["é\n".encode(), codecs.BOM_UTF8 + "é\r\n".encode(), "é\r\n".encode("utf-16")])
def test_text_reads_alike_as_windows_saves_it(tmp_path, raw):
    (tmp_path / "book.txt").write_bytes(raw)
    assert data.read(tmp_path / "book.txt") == "é\n"


def test_each_epoch_has_every_row_that_is_not_held_out_once(model, tmp_path):
    chat, text = Chat(Pretrained(model)), "".join(map(str, range(100, 135)))
    (tmp_path / "book.txt").write_text(text)
    rows = data.load(tmp_path / "book.txt", chat, length=9)
    first, second = ([rows.batch(step, seed=0) for step in steps] for steps in (range(8), range(8, 16)))
    expected = sorted(f" {text}"[start : start + 10] for start in range(0, 100, 10))
    for epoch in (first, second):
        assert sorted(chat.tokenizer.decode(batch.tokens[0]) for batch in [*epoch, *rows.held_out]) == expected
    assert not np.array_equal([batch.tokens for batch in first], [batch.tokens for batch in second])
