"""Selectors pick leaves by path: a glob, a compiled regular expression, a function, an NNX filter, or a list."""

import difflib
import fnmatch
import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from optaxext._tree.paths import ANY_PATH

Selector: TypeAlias = "str | re.Pattern[str] | Callable[[str, Any], bool] | Sequence[Selector]"

_NEAREST_PATHS = 3


class Paths:
    """A selector of exactly these paths, which errors show as `name`."""

    def __init__(self, name: str, paths: Iterable[str]) -> None:
        self.name, self.paths = name, frozenset(paths)

    def __call__(self, path: str, leaf: Any) -> bool:
        return path in self.paths

    def __repr__(self) -> str:
        return self.name


def is_selector(value: Any) -> bool:
    """Whether `value` has the form of a selector."""
    if isinstance(value, list | tuple):
        return all(is_selector(part) for part in value)
    return isinstance(value, str | re.Pattern) or callable(value)


def is_nnx_filter(value: Any) -> bool:
    """Whether `value` is a type of NNX variable, or one of NNX's predicates. A program without Flax has none."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    return issubclass(value, variable) if isinstance(value, type) else type(value).__module__ == "flax.nnx.filterlib"


def check_selector(name: str, value: Any) -> None:
    """Requires the form of a selector."""
    if not is_selector(value):
        raise ValueError(
            f'{name} must be a selector, got {value!r}. Pass a glob such as "**/kernel", a compiled regular '
            "expression, a function (path, leaf) -> bool, or a list of these."
        )


def matches(selector: Selector, path: str, leaf: Any) -> bool:
    """Whether `selector` picks the leaf at `path`. None stands for a leaf of which only the path is known."""
    if isinstance(selector, str):
        is_glob = "*" in selector or "?" in selector or "[" in selector
        return selector == path or (is_glob and _glob_matches(_parse_glob(selector), path.split("/")))
    if isinstance(selector, re.Pattern):
        return selector.search(path) is not None
    if callable(selector):
        return _ask(selector, path, leaf)
    return any(matches(part, path, leaf) for part in selector)


def select(selector: Selector, leaves: Mapping[str, Any]) -> set[str]:
    """Finds the paths in `leaves` that `selector` picks."""
    return {path for path, leaf in leaves.items() if matches(selector, path, leaf)}


def require_match(owner: str, selector: Selector, leaves: Mapping[str, Any]) -> None:
    """Raises unless every part of `selector` picks one of `leaves`."""
    if isinstance(selector, list | tuple) and selector:
        for part in selector:
            require_match(owner, part, leaves)
        return
    if ANY_PATH in leaves or (isinstance(selector, str) and selector in leaves):
        return
    if isinstance(selector, Paths) and not selector.paths:
        raise ValueError(
            f"{owner} selects nothing with {selector}: no leaf of the model is of that kind. Leave it out."
        )
    if not any(matches(selector, path, leaf) for path, leaf in leaves.items()):
        shown = show_selector(selector)
        raise ValueError(
            f"{owner} selects nothing with {shown}. Nearest paths: {', '.join(_nearest(shown, list(leaves)))}. "
            'A glob covers the whole path: "*" stays inside a segment and "**" spans any number.'
        )


def show_selector(selector: Selector) -> str:
    """Writes a selector as the user did, for a message."""
    if isinstance(selector, list | tuple):
        return f"[{', '.join(map(show_selector, selector))}]"
    if isinstance(selector, str | re.Pattern):
        return f'"{getattr(selector, "pattern", selector)}"'
    return getattr(selector, "__name__", repr(selector))


class _UnseenError(Exception):
    """A function needs more than the path, so it may pick the leaf."""


class _Unseen:
    """Stands in for a leaf of which only the path is known."""

    def __getattr__(self, name: str) -> Any:
        raise _UnseenError


def _ask(function: Callable[[str, Any], bool], path: str, leaf: Any) -> bool:
    try:
        return bool(function(path, _Unseen() if leaf is None else leaf))
    except _UnseenError:
        return True
    except TypeError as error:
        raise ValueError(
            f'The selector {show_selector(function)} failed on "{path}": {error}. A selector function takes '
            "(path, leaf), and may read the leaf's shape and dtype but not its values."
        ) from error


@functools.lru_cache(maxsize=1024)
def _parse_glob(glob: str) -> tuple[re.Pattern[str] | None, ...]:
    """Compiles one pattern for each segment. None stands for `**`."""
    return tuple(None if part == "**" else re.compile(fnmatch.translate(part)) for part in glob.split("/"))


def _glob_matches(glob: Sequence[re.Pattern[str] | None], segments: Sequence[str]) -> bool:
    consumed = {0}  # the numbers of segments that the parts so far can match
    for part in glob:
        if part is None:
            consumed = set(range(min(consumed), len(segments) + 1))
        else:
            consumed = {count + 1 for count in consumed if count < len(segments) and part.match(segments[count])}
        if not consumed:
            return False
    return len(segments) in consumed


def _nearest(text: str, paths: Sequence[str]) -> list[str]:
    words = re.findall(r"\w+", text.lower())

    @functools.cache
    def likeness(word: str, segment: str) -> float:
        return difflib.SequenceMatcher(None, word, segment).ratio()

    def distance(path: str) -> float:
        return -sum(max(likeness(word, segment) for segment in path.lower().split("/")) for word in words)

    return sorted(paths, key=distance)[:_NEAREST_PATHS] or ["none, the tree has no floating-point leaves"]
