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
_BARE_NUMBERS = {"accumulate": "rule", "clip_globally": "max_norm"}  # the argument that a number stands for
_FORM = "Write path=value, as in groups.embed.learning_rate=3e-4."


class Applied(NamedTuple):
    """An override, and the path that it changed. The path is empty until the override has been understood."""

    text: str
    path: KeyPath


def apply_overrides(config: dict[str, Any], overrides: Overrides | None, applied: list[Applied]) -> None:
    """Changes `config` in place, in order. Each change is added to `applied` before it can fail."""
    known = _group_names(config)
    for text in _texts(overrides):
        applied.append(Applied(str(text), ()))
        keys, rest = _split_path(str(text))
        if not is_mapping(overrides):
            value = _read_value(rest)
        elif rest:
            raise ConfigError(_FORM)
        else:
            value = overrides[text]
        holder, path = _descend(config, keys)
        applied[-1] = Applied(str(text), path)
        holder[path[-1]] = plain_value(value, path, Budget())
    _refuse_misspelled_groups(config, known, applied)


def _texts(overrides: Overrides | None) -> list[Any]:
    """Lists the overrides, or only their paths if they are a mapping."""
    if overrides is None:
        return []
    if is_mapping(overrides):
        return list(overrides)
    is_several = isinstance(overrides, Iterable) and not isinstance(overrides, str)
    texts = list(overrides) if is_several else [overrides]
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"overrides must be strings or a mapping from path to value, got {show(overrides)}. {_FORM}")
    return texts


def _split_path(text: str) -> tuple[list[str], str]:
    """Reads the keys of the path that `text` starts with, and returns them with the rest of it."""
    found = _PATH.match(text)
    if found is None:
        raise ConfigError(_FORM)
    keys = [key[1:-1] if key[0] in "\"'" else key.strip() for key in re.findall(_SEGMENT, found[0])]
    if len(keys) > MAX_DEPTH:
        raise ConfigError(TOO_DEEP)
    return keys, text[found.end() :].strip()


def _read_value(rest: str) -> Any:
    """Reads what follows the path: an equals sign, and a value in YAML."""
    written = rest[1:].strip()
    if not (rest.startswith("=") and written):
        raise ConfigError(_FORM)
    # The shell has taken the quotes from a glob, and YAML would see an alias.
    return written if written.startswith("*") else parse_yaml(written).data


def _descend(config: dict[str, Any], keys: list[str]) -> tuple[Any, KeyPath]:
    """Finds or makes the container of the last key, and returns it with the path as the config spells it."""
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
    """Returns what an absent key stands for, so that an override can change one part of it."""
    first, last = fold_key(str(path[0])), fold_key(str(path[-1]))
    is_inherited = len(path) == 3 and first == "groups" and last in INHERITED
    if is_inherited and (inherited := Node(config).get(last)) is not None:
        return copy.deepcopy(inherited.value)
    if last == "optimizer":
        return "adafactor"
    return {"default": {}} if len(path) == 1 and first == "groups" else None


def _opened(node: Node) -> Any:
    """Writes a value in its long form, to which keys can be added."""
    if isinstance(node.value, dict | list):
        return node.value
    if node.value is None or isinstance(node.value, bool):
        return {}
    if isinstance(node.value, str):
        return {"name": node.value}
    if argument := _BARE_NUMBERS.get(fold_key(str(node.path[-1]))):
        return {argument: node.value}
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
