"""The plain data that all three formats can hold, and the limits on it."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxext.config._nodes import ConfigError, KeyPath, fold_key, show

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_TEXT = 4096

TOO_DEEP = f"The config is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it."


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
    """`config` as fresh dicts, lists and scalars that share nothing, not even where the file had an alias."""
    if not isinstance(config, Mapping):
        raise ConfigError(f"A config is a mapping with keys such as optimizer and learning_rate, got {show(config)}.")
    return plain_value(config, (), Budget())


def plain_value(value: Any, path: KeyPath, budget: Budget) -> Any:
    budget.spend(path=path)
    if isinstance(value, Mapping):
        return _plain_mapping(value, path, budget)
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return [plain_value(item, (*path, index), budget) for index, item in enumerate(value)]
    scalar = _plain_scalar(value, path)
    return {} if scalar is None and is_groups(path[:-1]) else scalar


def is_groups(path: KeyPath) -> bool:
    """Whether the keys under `path` are the names of groups."""
    return bool(path) and fold_key(str(path[-1])) == "groups"


def _plain_mapping(mapping: Mapping[Any, Any], path: KeyPath, budget: Budget) -> dict[str, Any]:
    copy: dict[str, Any] = {}
    for key, value in mapping.items():
        if not isinstance(key, str | numbers.Integral) or isinstance(key, bool):
            raise ConfigError(f"Keys must be text, got {show(key)}. Pass a string.", path)
        _plain_scalar(str(key), path)  # checks its length
        if str(key) in copy:
            raise ConfigError("Duplicate key: it is given as a number and as text. Remove one.", (*path, str(key)))
        copy[str(key)] = plain_value(value, (*path, str(key)), budget)
    return copy


def _plain_scalar(value: Any, path: KeyPath) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str) and len(value) > MAX_TEXT:
        raise ConfigError(f"{show(value)} is longer than {MAX_TEXT:,} characters, which is the limit. Split it.", path)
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
