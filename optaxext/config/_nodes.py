"""A config's values together with their places, so that every error can say where it is."""

import contextlib
import dataclasses
import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from optaxext.config._hints import hint_for_key

KeyPath = tuple[str | int, ...]
Lines = dict[KeyPath, int]


class Parsed(NamedTuple):
    """What a file holds, and the line of each key."""

    data: Any
    lines: Lines
    blanks: list[KeyPath]  # the keys with nothing after their colon


class ConfigError(ValueError):
    """A mistake at one key, or on one line of a file."""

    def __init__(self, problem: str, path: KeyPath = (), line: int | None = None) -> None:
        super().__init__(problem, path, line)
        self.problem, self.path, self.line = problem, path, line

    def __str__(self) -> str:
        return f"{show_path(self.path)}: {self.problem}" if self.path else self.problem


@dataclasses.dataclass(frozen=True)
class Node:
    """A value of a config, with its place.

    `level` is 0 at the top, and one more inside each group. Of two settings, the one with the higher level wins.
    `blanks` are the paths in the whole file that have nothing after their colon. Their values are None.
    """

    value: Any
    path: KeyPath = ()
    level: int = 0
    blanks: frozenset[KeyPath] = frozenset()

    @property
    def is_blank(self) -> bool:
        return self.value is None and self.path in self.blanks

    def error(self, problem: str) -> ConfigError:
        return ConfigError(problem, self.path)

    def mismatch(self, expected: str, remedy: str = "") -> ConfigError:
        return self.error(f"Expected {expected}, got {show(self.value)}. {remedy}".rstrip())

    def holding(self, value: Any) -> "Node":
        return dataclasses.replace(self, value=value)

    def _child(self, key: str | int, deeper: int = 0) -> "Node":
        return Node(self.value[key], (*self.path, key), self.level + deeper, self.blanks)

    def entries(self, expected: str = "a mapping of keys to values", deeper: int = 0) -> dict[str, "Node"]:
        if not isinstance(self.value, dict):
            raise self.mismatch(expected)
        return {key: self._child(key, deeper) for key in self.value}

    def elements(self) -> list["Node"]:
        if not isinstance(self.value, list):
            raise self.mismatch("a list")
        return [self._child(index) for index in range(len(self.value))]

    def get(self, key: str) -> "Node | None":
        """Returns the child at `key`, in whatever case it is written."""
        found = find_key(key, self.value) if isinstance(self.value, dict) else None
        return None if found is None else self._child(found)

    def without(self, *keys: str) -> "Node":
        return self.holding({key: value for key, value in self.value.items() if fold_key(key) not in keys})

    def fields(self, known: Collection[str], owner: str, *, is_open: bool = False) -> dict[str, "Node"]:
        """Returns the children, each under its spelling in `known`. Any other key is an error, unless `is_open`."""
        fields: dict[str, Node] = {}
        for written, child in self.entries().items():
            key = find_key(written, known) or (written if is_open else None)
            if key is None:
                valid = f"Valid keys: {', '.join(known)}." if known else "It takes no arguments."
                hint = hint_for_key(fold_key(written), known)
                raise child.error(f"Unknown key {show(written)} in {owner}. {hint}{valid}")
            if key in fields:
                raise child.error(f"Duplicate key: {show(fields[key].path[-1])} is the same. Remove one.")
            fields[key] = child
        return fields


@contextlib.contextmanager
def blaming(node: Node, arguments: Mapping[str, Node]) -> Iterator[None]:
    """Pins a factory's complaint on the first of the `arguments` that it mentions, or else on `node`."""
    try:
        yield
    except ConfigError:
        raise
    except (ValueError, TypeError, ArithmeticError, LookupError, AssertionError) as error:
        mentioned = (arguments[word] for word in re.findall(r"\w+", str(error)) if word in arguments)
        raise next(mentioned, node).error(str(error) or repr(error)) from error


def fold_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def find_key(written: str, keys: Collection[str]) -> str | None:
    """Finds the one of `keys` that `written` spells, whatever its case and hyphens."""
    if written in keys:
        return written
    return next((key for key in keys if fold_key(key) == fold_key(written)), None)


def show(value: Any) -> str:
    """Writes a value, cut to a length that suits a message."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    shortener.maxlevel = 2
    return "null" if value is None else shortener.repr(value)


def show_path(path: KeyPath) -> str:
    """Writes a path as an override spells it."""
    parts = []
    for key in path:
        text = str(key)[:80]
        needs_quotes = re.search(r"[.=\s]|^$", text)
        parts.append(f'"{text}"' if needs_quotes else text)
    return ".".join(parts)
