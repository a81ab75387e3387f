import codecs
import gzip

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from optaxext.demo import data

TEXT = "".join(f"Line {number}: naïve 文字 🙂\n" for number in range(100))


def corpus_of(folder, content):
    (folder / "text").write_bytes(content)
    return data.load_corpus(folder / "text")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("has_mark", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_reads_as_clean_utf8_however_it_was_saved(tmp_path, encoding, has_mark, line_end):
    corpus = corpus_of(tmp_path, ("\ufeff" * has_mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert corpus.train.tobytes() + corpus.held_out.tobytes() == TEXT.encode()


def test_utf32_is_not_taken_for_utf16(tmp_path):
    corpus = corpus_of(tmp_path, codecs.BOM_UTF32_LE + TEXT.encode("utf-32-le"))
    assert corpus.train.tobytes() + corpus.held_out.tobytes() == TEXT.encode()


def test_text_in_an_older_encoding_is_learned_as_it_is(tmp_path):
    assert corpus_of(tmp_path, "déjà vu\n".encode("latin-1") * 200).train.tobytes().startswith(b"d\xe9j\xe0 vu\n")


@pytest.mark.parametrize("content", [gzip.compress(TEXT.encode(), mtime=0), bytes(4000), bytes(range(256)) * 8])
def test_a_binary_file_is_refused(tmp_path, content):
    with pytest.raises(ValueError, match="is not plain text"):
        corpus_of(tmp_path, content)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_MAX_BYTES", 2**20)
    with pytest.raises(ValueError, match="larger than 1 MiB"):
        corpus_of(tmp_path, b"a" * (2**20 + 1))


@example(1000)
@given(st.integers(1000, 300_000))
def test_any_accepted_text_yields_batches_and_holds_a_tenth_out(tmp_path_factory, length):
    corpus = corpus_of(tmp_path_factory.mktemp("corpus"), b"a" * length)
    assert len(corpus.train) + len(corpus.held_out) == length
    assert len(corpus.held_out) == pytest.approx(length / 10, rel=0.01)
    assert corpus.batch(length).shape == (4, 65)
    assert 1 <= len(corpus.held_out_batch()) <= 256


def test_held_out_help_text_is_hardly_ever_in_the_training_text():
    corpus = data.load_corpus()
    train, rows = corpus.train.tobytes(), corpus.held_out_batch(64, context=300).astype(np.uint8)
    assert np.mean([row.tobytes() in train for row in rows]) < 0.05


def test_a_batch_is_consecutive_bytes_chosen_by_step_and_seed():
    corpus = data.Corpus(np.arange(256, dtype=np.uint8), np.zeros(100, np.uint8))
    assert (np.diff(corpus.batch(3, seed=1)) == 1).all()
    assert (corpus.batch(3, seed=1) == corpus.batch(3, seed=1)).all()
    assert len({corpus.batch(step, seed).tobytes() for step in (1, 3) for seed in (1, 3)}) == 4
