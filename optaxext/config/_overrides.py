"""Changes to a config from a command line or a sweep: `groups.embed.learning_rate=3e-4`."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from optaxext.config._data import MAX_DEPTH, TOO_DEEP, Budget, is_mapping, plain_value
from optaxext.config._groups import INHERITED
from optaxext.config._hints import spelling
from optaxext.config._nodes import ConfigError, KeyPath, Node, find_key, fold_key, show
from optaxext.config._yaml import parse_yaml

Overrides = str | Iterable[str] | Mapping[str, Any]

_SEGMENT = r"""(?:"[^"]*+"|'[^']*+'|[^.=\[\]"']++)"""
_PATH = re.compile(rf"{_SEGMENT}(?:\.{_SEGMENT}|\[\d+\])*+")
_FORM = "Write path=value, as in groups.embed.learning_rate=3e-4."


class Applied(NamedTuple):
    text: str
    path: KeyPath


def apply_overrides(config: dict[str, Any], overrides: Overrides | None, applied: list[Applied]) -> None:
    """Changes `config` in place, in order. Each change is added to `applied` before it can fail."""
    known = _group_names(config)
    for text, given in _listed(overrides):
        applied.append(Applied(text, ()))
        keys, value = _parse(text, given)
        holder, path = _descend(config, keys)
        applied[-1] = Applied(text, path)
        holder[path[-1]] = plain_value(value, path, Budget())
    _refuse_misspelled_groups(config, known, applied)


def _listed(overrides: Overrides | None) -> list[tuple[str, list[Any]]]:
    """Each override's text, with its value in a list if that is given apart."""
    if is_mapping(overrides):
        return [(str(key), [overrides[key]]) for key in overrides]
    listed = [overrides] if isinstance(overrides, str) else () if overrides is None else overrides
    texts = list(listed) if isinstance(listed, Iterable) else [listed]
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"overrides must be strings or a mapping from path to value, got {show(overrides)}. {_FORM}")
    return [(text, []) for text in texts]


def _parse(text: str, given: list[Any]) -> tuple[list[str], Any]:
    found = _PATH.match(text)
    rest = text[found.end() :].strip() if found else ""
    if found is None or (rest if given else not rest.startswith("=") or rest == "="):
        raise ConfigError(_FORM)
    keys = [key[1:-1] if key[0] in "\"'" else key.strip() for key in re.findall(_SEGMENT, found[0])]
    if len(keys) > MAX_DEPTH:
        raise ConfigError(TOO_DEEP)
    if given:
        return keys, given[0]
    written = rest[1:].strip()
    # The shell has taken the quotes from a glob, and YAML would see an alias.
    return keys, written if written.startswith("*") else parse_yaml(written).data


def _descend(config: dict[str, Any], keys: list[str]) -> tuple[Any, KeyPath]:
    """The container of the last key, made if need be, and the path as the config spells it."""
    holder: Any = config
    path: KeyPath = ()
    for key in keys[:-1]:
        path = (*path, _slot(holder, key, path))
        is_absent = isinstance(holder, dict) and path[-1] not in holder
        current = _implied(config, path) if is_absent else holder[path[-1]]
        holder[path[-1]] = _opened(Node(current, path))
        holder = holder[path[-1]]
    return holder, (*path, _slot(holder, keys[-1], path))


def _slot(holder: Any, key: str, path: KeyPath) -> str | int:
    if isinstance(holder, dict):
        return find_key(key, holder) or key
    if key not in map(str, range(len(holder))):
        raise ConfigError(f"This is a list of {len(holder)}, so {show(key)} must be a position in it, from 0.", path)
    return int(key)


def _implied(config: dict[str, Any], path: KeyPath) -> Any:
    """What an absent key stands for, so that an override can change one part of it."""
    first, last = fold_key(str(path[0])), fold_key(str(path[-1]))
    is_inherited = len(path) == 3 and first == "groups" and last in INHERITED
    if is_inherited and (inherited := Node(config).get(last)) is not None:
        return copy.deepcopy(inherited.value)
    if last == "optimizer":
        return "adafactor"
    return {"default": {}} if len(path) == 1 and first == "groups" else None


def _opened(node: Node) -> Any:
    """The long form of a value, which has room for more keys."""
    if isinstance(node.value, dict | list):
        return node.value
    if node.value is None or isinstance(node.value, bool):
        return {}
    if isinstance(node.value, str):
        return {"name": node.value}
    if fold_key(str(node.path[-1])) == "accumulate":
        return {"rule": node.value}
    raise node.error(f"This is the number {node.value}, which has no keys. Override it whole.")


def _group_names(config: dict[str, Any]) -> list[str]:
    groups = Node(config).get("groups")
    return list(groups.value) if groups and isinstance(groups.value, dict) else ["default"]


def _refuse_misspelled_groups(config: dict[str, Any], known: list[str], applied: list[Applied]) -> None:
    """A misspelled group would be a new one that takes the rest, and the intended one would stay as it was."""
    groups = Node(config).get("groups")
    if groups is None or not isinstance(groups.value, dict) or Node(config).get("labels"):
        return
    paths = {change.path for change in applied}
    for name, group in groups.entries().items():
        if name not in known and not paths & {groups.path, group.path} and group.get("select") is None:
            raise group.error(
                f"Unknown group {show(name)}. {spelling(name, known)}The groups are {', '.join(known)}. "
                f"To add one, give it a select, or start with groups.{name}={{}}."
            )
