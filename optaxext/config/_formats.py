"""Turns the bytes of a YAML, TOML or JSON file into data, and data into text."""

import collections
import io
import json
import re
import tomllib
from typing import Any

import chardet
import tomli_w

from optaxext.config._data import MAX_BYTES, MAX_DEPTH, TOO_DEEP
from optaxext.config._nodes import ConfigError, KeyPath, Parsed, show
from optaxext.config._yaml import YamlSyntaxError, parse_yaml, write_yaml

_ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_NOT_TEXT = "The file is not text, is cut short, or mixes encodings. Save it as UTF-8."
# tomllib gives no positions, so these find the line on which each key starts.
_TOML_NAME = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_TOML_KEY = rf"(?:{_TOML_NAME})(?:[ \t]*+\.[ \t]*+(?:{_TOML_NAME}))*+"
_TOML_LINE = re.compile(
    rf"[ \t]*+(?:\[\[?[ \t]*+(?P<table>{_TOML_KEY})[ \t]*+\]\]?[ \t]*+(?:#|$)|(?P<key>{_TOML_KEY})[ \t]*+=)"
)
_TOML_DEEP_KEY = re.compile(rf"\.(?:[ \t]*+(?:{_TOML_NAME})[ \t]*+\.){{{MAX_DEPTH}}}")
_TOML_DUPLICATES = ("Cannot overwrite", "Cannot declare", "Cannot redefine", "Cannot mutate", "Duplicate")


def decode(raw: bytes) -> str:
    """Reads the text of a file, less what editors, web pages and chats add. Every line keeps its number."""
    encoding = chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=MAX_BYTES)["encoding"]
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding or "utf-8").read()
    except UnicodeError:
        raise ConfigError(_NOT_TEXT) from None
    # One stray byte makes UTF-8 look like Windows-1252, which would garble every accent without a word.
    if encoding == "Windows-1252" and not raw.decode(errors="ignore").isascii():
        raise ConfigError(_NOT_TEXT)
    text = text.lstrip("\ufeff").replace("\xa0", " ")
    fenced = re.fullmatch(r"(\s*+)```\w*+ *+(\n.*\n)```\s*+", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def _parse_json(text: str) -> Parsed:
    """Reads the values with the standard parser. That gives no lines, so those come from reading the text as YAML."""
    repeated: list[str] = []

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        counts = collections.Counter(key for key, _ in pairs)
        repeated.extend(key for key in counts if counts[key] > 1)
        return dict(pairs)

    try:
        data = json.loads(text, object_pairs_hook=as_dict) if text.strip() else None
    except json.JSONDecodeError as error:
        remedy = "JSON needs double quotes, and allows neither comments nor a comma after the last item."
        problem = f"Not valid JSON: {error.msg} (column {error.colno}). {remedy}"
        raise ConfigError(problem, line=error.lineno) from None
    try:
        lines = parse_yaml(text.expandtabs()).lines  # which also refuses a repeated key, with both lines
    except YamlSyntaxError:  # as for a line break between a key and its colon
        lines = {}
    if repeated:
        raise ConfigError(f"Duplicate key {show(repeated[0])}. Remove one.")
    return Parsed(data, lines, [])


def _write_json(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2, ensure_ascii=False) + "\n"


def _parse_toml(text: str) -> Parsed:
    # tomllib takes quadratic time over a long dotted key.
    if _TOML_DEEP_KEY.search(text):
        raise ConfigError(TOO_DEEP)
    try:
        # Without a final line end, an error on the last line comes with no number.
        data = tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        raise _toml_error(str(error), text) from None
    return Parsed(data or None, {path: line for line, path in _toml_keys(text).items()}, [])


def _toml_error(message: str, text: str) -> ConfigError:
    """Adds the remedy to tomllib's `message`, and moves its line to where the other formats have it."""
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
    """Finds the key that starts on each line. A long string may fool it, which only affects messages."""
    keys: dict[int, KeyPath] = {}
    table: KeyPath = ()
    for line, source in enumerate(text.split("\n"), 1):
        if found := _TOML_LINE.match(source):
            names = tuple(name.strip("\"'") for name in re.findall(_TOML_NAME, found["table"] or found["key"]))
            if found["table"]:
                keys[line] = table = names
            else:
                keys[line] = table + names
    return keys


def _write_toml(config: dict[str, Any]) -> str:
    # An empty file is refused as a mistake, so an empty config spells out its meaning.
    return tomli_w.dumps(_spell_nulls(config or {"optimizer": "adafactor"}))


def _spell_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spell_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_nulls(item) for item in value]
    return "none" if value is None else value


# The reader and the writer of each suffix.
FORMATS = {
    ".yaml": (parse_yaml, write_yaml),
    ".yml": (parse_yaml, write_yaml),
    ".toml": (_parse_toml, _write_toml),
    ".json": (_parse_json, _write_json),
}
