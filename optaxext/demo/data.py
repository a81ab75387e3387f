"""Text as bytes: reading it, holding some out, and cutting it into batches."""

import dataclasses
import os

import chardet
import numpy as np

__all__ = ["BATCH_SIZE", "CONTEXT", "Corpus", "load_corpus"]

CONTEXT = 64
BATCH_SIZE = 4

_MIN_BYTES = 1000
_MAX_BYTES = 256 * 2**20
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    """Two arrays of bytes. A row of a batch has `context` inputs, and one more byte as the last one's target."""

    train: np.ndarray
    held_out: np.ndarray

    def batch(self, step: int, seed: int = 0, size: int = BATCH_SIZE, context: int = CONTEXT) -> np.ndarray:
        """Draws training rows. They depend on the step and the seed alone, so a resumed run meets the same ones."""
        starts = np.random.default_rng([seed, step]).integers(len(self.train) - context, size=size)
        return _rows(self.train, starts, context)

    def held_out_batch(self, size: int = 256, context: int = CONTEXT) -> np.ndarray:
        """Takes at most `size` rows, spread evenly over the held-out text."""
        count = min(size, (len(self.held_out) - 1) // context)
        return _rows(self.held_out, np.linspace(0, len(self.held_out) - context - 1, count).astype(int), context)


def load_corpus(path: str | os.PathLike[str] | None = None) -> Corpus:
    """Reads the text of a file, or else Python's own help topics, and holds a tenth of it out."""
    text = np.frombuffer(_help_topics() if path is None else _read_text(os.fspath(path)), np.uint8)
    # Pieces from all over the text, since its end may be unlike the rest.
    pieces = np.array_split(text, 10 * min(max(len(text) // 10_000, 1), 20))
    train = [piece for index, piece in enumerate(pieces) if index % 10 != 9]
    return Corpus(np.concatenate(train), np.concatenate(pieces[9::10]))


def _rows(text: np.ndarray, starts: np.ndarray, context: int) -> np.ndarray:
    return text[starts[:, None] + np.arange(context + 1)].astype(np.int32)


def _help_topics() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ValueError("This Python was built without pydoc_data. Pass a text file with --data.") from None
    # Topics quote one another at length. Keeping each paragraph once keeps the held-out ones out of training.
    paragraphs = (paragraph.strip("\n") for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def _read_text(path: str) -> bytes:
    if os.path.isdir(path):
        raise ValueError(f"{path!r} is a folder. Pass one text file.")
    try:
        with open(path, "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path!r}: {error.strerror}. Pass a text file that you can open.") from None
    if len(raw) > _MAX_BYTES:
        raise ValueError(f"{path!r} is larger than {_MAX_BYTES // 2**20} MiB, the demo's limit. Pass a part of it.")
    text = _as_utf8(raw, path).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not text.strip():
        raise ValueError(f"{path!r} is empty. Pass at least {_MIN_BYTES:,} bytes of text.")
    if len(text) < _MIN_BYTES:
        raise ValueError(f"{path!r} is too short, at {len(text)} bytes. Pass at least {_MIN_BYTES:,} bytes of text.")
    return text


def _as_utf8(raw: bytes, path: str) -> bytes:
    """Recodes UTF-16 and UTF-32. Text in any other encoding keeps its bytes, which suits a model of bytes."""
    encoding = chardet.detect(raw, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"]
    refusal = ValueError(f"{path!r} is not plain text. Unpack it, or save it as UTF-8.")
    try:
        text = raw.decode(encoding or "utf-8", "surrogateescape")
    except UnicodeError:
        raise refusal from None
    if "\0" in text:
        raise refusal
    return text.removeprefix("\ufeff").encode("utf-8", "surrogateescape")
