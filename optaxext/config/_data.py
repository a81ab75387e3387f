"""The plain data that all three formats can hold, and the limits on it."""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._tree.axes import Axes, InferredAxes, given_fields, role_of, with_role
from optaxext._tree.checks import is_traced
from optaxext._tree.selectors import Paths
from optaxext.config._nodes import ConfigError, KeyPath, fold_key, show

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_TEXT = 4096

TOO_DEEP = f"The config is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it."


class PrefixedInteger(str):
    """YAML's unquoted 0x10, 0o17 or 0b11. It stays text wherever text is allowed, as in a selector."""


class Budget:
    """Counts values and levels, so that a small file cannot stand for a huge config."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def spend(self, values: int = 1, path: KeyPath = ()) -> None:
        self._left -= values
        if len(path) > MAX_DEPTH:
            raise ConfigError(TOO_DEEP, path[:3])
        if self._left < 0:
            raise ConfigError(
                f"The config holds more than {MAX_VALUES:,} values once aliases and inherited settings are expanded, "
                "which is the limit. Use globs in place of long lists."
            )


def plain_copy(config: Any) -> dict[str, Any]:
    """Copies `config` into fresh dicts, lists and scalars that share nothing, not even where the file had an alias."""
    if not is_mapping(config):
        raise ConfigError(f"A config is a mapping with keys such as optimizer and learning_rate, got {show(config)}.")
    return plain_value(config, (), Budget())


def plain_value(value: Any, path: KeyPath, budget: Budget) -> Any:
    budget.spend(path=path)
    if isinstance(value, Axes):
        role = role_of(value, "", None)
        value = given_fields(value)
        if role:
            value["role"] = role
    elif isinstance(value, InferredAxes):
        value = {key: with_role(rule, value.roles[key]) if key in value.roles else rule for key, rule in value.items()}
    elif isinstance(value, Paths):
        value = sorted(value.paths)
    if is_mapping(value):
        return _plain_mapping(value, path, budget)
    if isinstance(value, Sequence) and not (isinstance(value, str | bytes) or hasattr(type(value), "_fields")):
        return [_plain_item(value, index, (*path, index), budget) for index in range(len(value))]
    scalar = _plain_scalar(value, path)
    return {} if scalar is None and is_groups(path[:-1]) else scalar


def is_mapping(value: Any) -> TypeGuard[Mapping[Any, Any]]:
    """Whether `value` acts as a mapping. `ml_collections.ConfigDict` does, but is not registered as one."""
    return hasattr(type(value), "keys") and hasattr(type(value), "__getitem__")


def is_groups(path: KeyPath) -> bool:
    """Whether the keys under `path` are the names of groups."""
    return bool(path) and fold_key(str(path[-1])) == "groups"


def _plain_mapping(mapping: Mapping[Any, Any], path: KeyPath, budget: Budget) -> dict[str, Any]:
    copy: dict[str, Any] = {}
    # A ConfigDict lists its keys in alphabetical order, but the order of groups decides which one takes a leaf.
    attributes = getattr(mapping, "__dict__", {})
    keys = attributes.get("_fields", mapping) if "_sort_keys" in attributes else mapping
    for key in keys:
        if not isinstance(key, str | numbers.Integral) or isinstance(key, bool):
            raise ConfigError(f"Keys must be text, got {show(key)}. Pass a string.", path)
        _plain_scalar(str(key), path)  # checks its length
        if str(key) in copy:
            raise ConfigError("Duplicate key: it is given as a number and as text. Remove one.", (*path, str(key)))
        copy[str(key)] = _plain_item(mapping, key, (*path, str(key)), budget)
    return copy


def _plain_item(holder: Any, key: Any, path: KeyPath, budget: Budget) -> Any:
    try:
        value = holder[key]
    except Exception as error:  # OmegaConf resolves a value only now, and its errors share no built-in class
        raise ConfigError(f"The value cannot be read, so give it one. {error}", path) from error
    return plain_value(value, path, budget)


def _plain_scalar(value: Any, path: KeyPath) -> Any:
    if is_traced(value):
        if value.ndim or value.dtype == bool:
            raise ConfigError(f"A traced value must be a single number, got {jax.typeof(value)}. Pass one.", path)
        return value
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, str) and len(value) > MAX_TEXT:
        raise ConfigError(f"{show(value)} is longer than {MAX_TEXT:,} characters, which is the limit. Split it.", path)
    if value is None or isinstance(value, bool | PrefixedInteger):
        return value
    if isinstance(value, str):
        # TOML has no null, and people bring Python's None to the other formats.
        return None if value.lower() in ("none", "null") else str.__str__(value)
    if isinstance(value, int | float):
        if not (abs(value) < 2**63 if isinstance(value, int) else math.isfinite(value)):
            raise ConfigError("Numbers must be finite, and integers must fit 64 bits. Null turns a limit off.", path)
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, re.Pattern) and value == re.compile(str(value.pattern)):
        return {"regex": value.pattern}
    if isinstance(value, np.dtype | type(jnp.float32)) or (isinstance(value, type) and issubclass(value, np.generic)):
        return jnp.dtype(value).name
    raise ConfigError(
        f"Expected a number, text, a boolean, null, a list or a mapping, got {show(value)}. "
        "To use a function or class of your own, name it with config.register.",
        path,
    )
