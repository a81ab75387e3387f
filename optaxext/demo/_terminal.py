"""Printing that no text, the user's or the model's, can break or turn into terminal commands."""

import sys
from typing import TextIO


def say(text: str = "") -> None:
    _write(text, sys.stdout)


def complain(message: str) -> None:
    """Prints one line on stderr."""
    _write(" ".join(line.strip() for line in message.splitlines()), sys.stderr)


def printable(text: str) -> str:
    """`text` with no control character but line ends."""
    return "".join(char if char.isprintable() or char == "\n" else " " if char.isspace() else "?" for char in text)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "ascii"
    print(printable(text).encode(encoding, "replace").decode(encoding), file=stream, flush=True)
