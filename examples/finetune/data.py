"""Plain text or conversations, as batches of tokens."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import numpy as np

from examples.finetune.chat import Chat

SHORTEST_BUCKET = 64


class Example(NamedTuple):
    """A conversation or a piece of text. The loss counts the tokens where `is_learned` is true."""

    tokens: np.ndarray
    is_learned: np.ndarray


class Batch(NamedTuple):
    """A row has one more token than the model reads. In a packed row, `documents` numbers each token's example."""

    tokens: np.ndarray
    is_learned: np.ndarray
    documents: np.ndarray | None = None


class Data(NamedTuple):
    train: list[Batch]
    held_out: list[Batch]

    def batch(self, step: int, seed: int) -> Batch:
        """The batch depends on the step and the seed alone, so a resumed run meets the same ones."""
        epoch, position = divmod(step, len(self.train))
        return self.train[np.random.default_rng([seed, epoch]).permutation(len(self.train))[position]]


def load(path: Path | None, chat: Chat, length: int, held_out: int | None = None, layout: str = "packed") -> Data:
    """Makes batches of `length` tokens, and keeps `held_out` examples from all over the file out of training."""
    if path is None or path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        tokens = chat.encode(help_topics() if path is None else read(path))
        rows = [row for row in cut(tokens, length) if len(row.tokens) == length + 1]
        train, held = split(rows, held_out or 2, f"The text has {len(tokens):,} tokens, or {len(rows)} whole rows")
        return Data([stack([row], 1, length) for row in train], [stack([row], 1, length) for row in held])
    examples = read_lines(path, chat, length)
    train, held = split(examples, held_out or min(1 + len(examples) // 10, 32), f"{path} has {len(examples)} examples")
    # Files are often sorted by topic, and a batch should not be.
    train = [train[index] for index in np.random.default_rng(0).permutation(len(train))]
    make_batches = pack if layout == "packed" else bucket
    return Data(make_batches(train, length), make_batches(held, length))


def split(examples: list[Example], count: int, found: str) -> tuple[list[Example], list[Example]]:
    if len(examples) <= count:
        raise ValueError(f"{found}, and {count} are held out. Pass more data, or a smaller --length or --held-out.")
    chosen = (2 * np.arange(count) + 1) * len(examples) // (2 * count)
    return [examples[at] for at in np.delete(np.arange(len(examples)), chosen)], [examples[at] for at in chosen]


def cut(tokens: np.ndarray, length: int) -> list[Example]:
    """Cuts a text into pieces that fill a row. All tokens but the first of each are learned."""
    pieces = [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length + 1)]
    return [Example(piece, np.arange(len(piece)) > 0) for piece in pieces]


def pack(examples: list[Example], length: int) -> list[Batch]:
    """Puts whole examples end to end, so that little is padding and all batches have one shape."""
    rows: list[list[Example]] = []
    free = 0
    for example in examples:
        if len(example.tokens) > free:
            rows.append([])
            free = length + 1
        rows[-1].append(example)
        free -= len(example.tokens)
    batches = []
    for row in rows:
        joined = Example(*map(np.concatenate, zip(*row, strict=True)))
        starts = np.cumsum([len(example.tokens) for example in row])
        documents = np.searchsorted(starts, np.arange(length + 1), side="right").astype(np.int32)
        batches.append(stack([joined], 1, length)._replace(documents=documents[None]))
    return batches


def bucket(examples: list[Example], length: int) -> list[Batch]:
    """Gives each example a row, padded to `length` or to a half of it, a quarter and so on. Each compiles once."""
    buckets = defaultdict(list)
    for example in examples:
        width = length
        while width // 2 >= max(len(example.tokens) - 1, SHORTEST_BUCKET):
            width //= 2
        buckets[width].append(example)
    batches = []
    for width, members in buckets.items():
        rows = length // width
        batches += [stack(members[start : start + rows], rows, width) for start in range(0, len(members), rows)]
    return batches


def stack(examples: list[Example], rows: int, width: int) -> Batch:
    """Pads on the right, where causal attention never looks, with tokens that are not learned."""
    batch = Batch(np.zeros((rows, width + 1), np.int32), np.zeros((rows, width + 1), bool))
    for row, (tokens, is_learned) in enumerate(examples):
        batch.tokens[row, : len(tokens)] = tokens
        batch.is_learned[row, : len(tokens)] = is_learned
    return batch


def read_lines(path: Path, chat: Chat, length: int) -> list[Example]:
    examples = []
    # Not `splitlines`, which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(read(path).split("\n"), 1):
        try:
            if line.strip():
                examples += examples_in(json.loads(line), chat, length)
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}. Write one JSON object on each line."
            raise ValueError(f"{path}, line {number}: {problem}") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return examples


def examples_in(record: Any, chat: Chat, length: int) -> list[Example]:
    match record:
        case {"messages": list(messages)}:
            example = Example(*chat.encode_conversation(messages))
            if len(example.tokens) > length + 1:
                raise ValueError(f"the conversation has {len(example.tokens):,} tokens. Shorten it, or raise --length.")
            return [example]
        case {"text": str(text)}:
            text.encode()  # JSON can hold half of a surrogate pair, which is no text
            return cut(np.append(chat.encode(text), chat.end_tokens[:1]), length)
    raise ValueError('expected {"messages": [{"role": ..., "content": ...}, ...]} or {"text": ...}.')


def read(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Pass one text file.") from None
    encoding = chardet.detect(raw, max_bytes=len(raw))["encoding"] if raw else "utf-8"
    if encoding is None:
        raise ValueError(f"{path} is not text. Unpack it, or save it as UTF-8.")
    return path.read_text(encoding)


def help_topics() -> str:
    from pydoc_data.topics import topics

    # Topics quote one another. Keeping each paragraph once keeps the held-out ones out of training.
    return "\n\n".join(dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n")))
