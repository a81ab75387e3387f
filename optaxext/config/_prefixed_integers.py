"""Decides whether each of YAML's unquoted 0x10, 0o17 and 0b11 is a number or text.

A selector or a label may look like such a number. Only the key knows which it takes, so each is tried as text first,
and becomes a number if the key refuses that.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from optaxext.config._data import PrefixedInteger
from optaxext.config._nodes import ConfigError, KeyPath


class _Found(NamedTuple):
    holder: Any  # the dict or list that it is in
    path: KeyPath
    text: str

    @property
    def key_path(self) -> KeyPath:
        """The path of the key that it is the value of, alone or in a list."""
        path = self.path
        while isinstance(path[-1], int):
            path = path[:-1]
        return path


def check_and_settle_integers(config: dict[str, Any], check: Callable[[], object]) -> None:
    """Replaces each `PrefixedInteger` in `config` so that `check` passes, or lets the error of `check` through."""
    as_text = list(_find(config, ()))
    for found in as_text:
        found.holder[found.path[-1]] = found.text
    while True:
        try:
            check()
            return
        except ConfigError as error:
            # Keys of one name go together, so that many groups do not mean as many checks.
            refused = {found.key_path[-1] for found in as_text if error.path in (found.path, found.key_path)}
            if not refused:
                raise
        for found in as_text:
            if found.key_path[-1] in refused:
                found.holder[found.path[-1]] = int(found.text, 0)
        as_text = [found for found in as_text if found.key_path[-1] not in refused]


def _find(holder: Any, path: KeyPath) -> Iterator[_Found]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, PrefixedInteger):
            yield _Found(holder, (*path, key), str.__str__(value))
        elif isinstance(value, dict | list):
            yield from _find(value, (*path, key))
