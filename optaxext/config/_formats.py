"""Bytes to data and back, in each format."""

import json
import pathlib
import re
import tomllib
from collections.abc import Callable
from typing import Any, NamedTuple

import tomli_w

from optaxext.config._data import MAX_DEPTH, TOO_DEEP
from optaxext.config._nodes import ConfigError, KeyPath, show
from optaxext.config._yaml import parse_yaml, record_key, write_yaml

_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[][{}:,\n]')
_TOML_NAME = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_TOML_KEY = rf"(?:{_TOML_NAME})(?:[ \t]*+\.[ \t]*+(?:{_TOML_NAME}))*+"
_TOML_LINE = re.compile(
    rf"[ \t]*+(?:\[\[?[ \t]*+(?P<table>{_TOML_KEY})[ \t]*+\]\]?[ \t]*+(?:#|$)|(?P<key>{_TOML_KEY})[ \t]*+=)"
)
_TOML_DEEP_KEY = re.compile(rf"\.(?:[ \t]*+(?:{_TOML_NAME})[ \t]*+\.){{{MAX_DEPTH}}}")
_TOML_DUPLICATES = ("Cannot overwrite", "Cannot declare", "Cannot redefine", "Cannot mutate", "Duplicate")


class Format(NamedTuple):
    """`parse` returns the data and the line of each key."""

    parse: Callable[[str], tuple[Any, dict[KeyPath, int]]]
    write: Callable[[dict[str, Any]], str]


def format_of(path: pathlib.Path) -> Format:
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise ConfigError(f"The suffix {suffix!r} names no format. End the name in one of {', '.join(_FORMATS)}.")
    return _FORMATS[suffix]


def decode(raw: bytes) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""
    encoding = json.detect_encoding(raw)
    for attempt in (encoding, "cp1252") if encoding == "utf-8" else (encoding,):
        try:
            return _tidy(raw.decode(attempt))
        except UnicodeDecodeError:
            continue
    raise ConfigError(f"The file is not {encoding} text, or is cut short. Save it as UTF-8.")


def _tidy(text: str) -> str:
    """Undoes what editors, web pages and chats add. Every line keeps its number."""
    text = re.sub(r"\r\n?", "\n", text).lstrip("\ufeff").replace("\xa0", " ")
    fenced = re.fullmatch(r"(\s*+)```\w*+ *+(\n.*\n)```\s*+", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def _escape_spaces(text: str) -> str:
    """A no-break space that is meant must survive `_tidy`."""
    return text.replace("\xa0", "\\u00a0")


def _parse_json(text: str) -> tuple[Any, dict[KeyPath, int]]:
    if not text.strip():
        return None, {}
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        remedy = "JSON needs double quotes, and allows neither comments nor a comma after the last item."
        problem = f"Not valid JSON: {error.msg} (column {error.colno}). {remedy}"
        raise ConfigError(problem, line=error.lineno) from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    return data, _json_lines(text)


def _json_lines(text: str) -> dict[KeyPath, int]:
    """The line of each key in valid JSON. The standard parser gives no lines, and lets the last duplicate win."""
    lines: dict[KeyPath, int] = {}
    path: list[str | int] = []
    line, latest = 1, '""'
    for token in _JSON_TOKEN.findall(text):
        if token == "\n":
            line += 1
        elif token in ("{", "["):
            path.append("" if token == "{" else 0)
            if len(path) > MAX_DEPTH + 1:
                raise ConfigError(TOO_DEEP, line=line)
        elif token in ("}", "]"):
            path.pop()
        elif token == ":":
            path[-1] = json.loads(latest)
            record_key(lines, tuple(path), line)
        elif token != ",":
            latest = token
        elif isinstance(path[-1], int):
            path[-1] += 1
    return lines


def _write_json(config: dict[str, Any]) -> str:
    return _escape_spaces(json.dumps(config, indent=2, ensure_ascii=False)) + "\n"


def _parse_toml(text: str) -> tuple[Any, dict[KeyPath, int]]:
    # tomllib takes quadratic time over a long dotted key.
    if _TOML_DEEP_KEY.search(text):
        raise ConfigError(TOO_DEEP)
    try:
        # Without a final line end, an error on the last line comes with no number.
        data = tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        raise _toml_error(str(error), text) from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    return data or None, {path: line for line, path in _toml_keys(text).items()}


def _toml_error(message: str, text: str) -> ConfigError:
    found = re.search(r" \(at line (\d+), column \d+\)$", message)
    if found is None:
        return ConfigError(f"Not valid TOML: {message}. Close every bracket and quote.")
    line, problem = int(found[1]), message[: found.start()]
    if problem.startswith(_TOML_DUPLICATES):
        path = next((path for start, path in reversed(_toml_keys(text).items()) if start <= line), ())
        return ConfigError(f"Duplicate key ({problem}). Remove one.", path, line)
    source = [*text.split("\n"), ""][line - 1].strip()
    remedy = 'TOML writes key = value, with text in quotes, true and false in lower case, and "none" for null.'
    return ConfigError(f"Not valid TOML: {problem} in {show(source)}. {remedy}", line=line)


def _toml_keys(text: str) -> dict[int, KeyPath]:
    """The key that starts on each line. It only serves messages, so lines inside a long string may fool it."""
    keys: dict[int, KeyPath] = {}
    table: KeyPath = ()
    for line, source in enumerate(text.split("\n"), 1):
        if found := _TOML_LINE.match(source):
            names = tuple(name.strip("\"'") for name in re.findall(_TOML_NAME, found["table"] or found["key"]))
            keys[line] = names if found["table"] else table + names
            table = names if found["table"] else table
    return keys


def _write_toml(config: dict[str, Any]) -> str:
    # An empty file is refused as a mistake, so an empty config spells out its meaning.
    return _escape_spaces(tomli_w.dumps(_spell_nulls(config or {"optimizer": "adafactor"})))


def _spell_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spell_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_nulls(item) for item in value]
    return "none" if value is None else value


_FORMATS = {
    ".yaml": Format(parse_yaml, write_yaml),
    ".yml": Format(parse_yaml, write_yaml),
    ".toml": Format(_parse_toml, _write_toml),
    ".json": Format(_parse_json, _write_json),
}
