"""YAML, built from the parser's events.

PyYAML's own loaders read `1e-3` as text, `010` as 8 and a group called `no` as False, and let the last of two keys win.
Building from events mends that, constructs no objects, and stops at a limit before reading any further.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from optaxext.config._data import MAX_DEPTH, TOO_DEEP, Budget
from optaxext.config._nodes import ConfigError, KeyPath, fold_key, show

_INTEGER = re.compile(r"[-+]?[0-9]+(?:_[0-9]+)*$")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.(?:[0-9]+(?:_[0-9]+)*)?)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$")
_WORDS = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{word: float(word.replace(".", "")) for word in (".inf", "+.inf", "-.inf", ".nan")},
}
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "map", "seq"))}
_NEVER_BLANK = {
    "optimizer": "a name or frozen",
    **dict.fromkeys(("fuse", "skip_spikes", "plateau", "kahan_summation", "stochastic_rounding"), "true or false"),
}
_QUOTE_GLOBS = 'Put a glob that starts with * in quotes, as in "**/bias".'


def parse_yaml(text: str) -> tuple[Any, dict[KeyPath, int]]:
    """The data, and the line of each key."""
    composer = _Composer(yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    try:
        return composer.only_document(), composer.lines
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n")) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise ConfigError(f"YAML allows no character {chr(error.character)!r}. Remove it.", line=line) from None


def write_yaml(config: dict[str, Any]) -> str:
    # Reading turns a bare no-break space into a plain one. Here it is always in double quotes, so it can be escaped.
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True).replace("\xa0", "\\_")


class _Dumper(yaml.SafeDumper):
    """Quotes the text that we, unlike PyYAML, would read as something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        needs_quotes = text.lower() in _WORDS or _FLOAT.match(text) or not text.isprintable()
        return self.represent_scalar(_STANDARD + "str", text, style='"' if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_text)


class _Composer:
    def __init__(self, events: Iterator[Any]) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._events = events
        self._anchors: dict[str, Any] = {}
        self._budget = Budget()

    def only_document(self) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and not _is_blank(event):
                if data is not None:
                    raise ConfigError("A second document starts here. Keep one config in a file.", line=_line(event))
                data = self._value(event, ())
        return data

    def _value(self, event: Any, path: KeyPath) -> Any:
        self._budget.spend()
        if len(path) > MAX_DEPTH:
            raise ConfigError(TOO_DEEP, path[:3], _line(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"The alias *{event.anchor} refers to no finished anchor above it. {_QUOTE_GLOBS}"
                raise ConfigError(problem, path, _line(event))
            return self._anchors[event.anchor]
        if event.tag not in _TAGS:
            problem = f"The tag {show(event.tag)} is not allowed: a config holds plain data. Use config.register."
            raise ConfigError(problem, path, _line(event))
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*path, index)) for index, item in enumerate(self._children())]
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent) or event.tag not in _TAGS:
                raise ConfigError(f"A key must be plain text. {_QUOTE_GLOBS}", path, _line(event))
            record_key(self.lines, (*path, event.value), _line(event))
            value = self._value(_unless_blank(next(self._events), (*path, event.value)), (*path, event.value))
            if event.value == "<<" and not event.style:
                self._merge(mapping, value, (*path, "<<"))
            else:
                mapping[event.value] = value
        return mapping

    def _merge(self, mapping: dict[str, Any], sources: Any, path: KeyPath) -> None:
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                raise ConfigError(f"Only mappings can be merged, got {show(source)}.", path, self.lines[path])
            self._budget.spend(1 + len(source))
            for key, value in source.items():
                mapping.setdefault(key, value)


def record_key(lines: dict[KeyPath, int], path: KeyPath, line: int) -> None:
    """Notes the line of a key. Raises if the key has been seen before."""
    if path in lines:
        raise ConfigError(f"Duplicate key, first given on line {lines[path]}. Remove one.", path, line)
    lines[path] = line


def _is_blank(event: Any) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not event.value and not event.style


def _unless_blank(event: Any, path: KeyPath) -> Any:
    """A bare `skip_spikes:` looks like "on" and a bare `optimizer:` like "inherit", but null means the opposite."""
    if _is_blank(event):
        *_, parent, key = ("", *(fold_key(str(key)) for key in path[-2:]))
        if key in _NEVER_BLANK and parent != "groups":
            raise ConfigError(
                f"The value is missing. Write {_NEVER_BLANK[key]}, or remove the key.", path, _line(event)
            )
    return event


def _scalar(event: Any) -> Any:
    text = event.value
    if event.tag in ("!", _STANDARD + "str") or (event.style and event.tag is None):
        return text
    # A longer integer is out of range anyway, and Python refuses to read the longest.
    if _INTEGER.match(text) and len(text) < 100 and event.tag != _STANDARD + "float":
        return int(text)
    return float(text) if _FLOAT.match(text) else _WORDS.get(text.lower(), text)


def _line(event: Any) -> int:
    return event.start_mark.line + 1


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> ConfigError:
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    if "nesting depth" in (error.problem or ""):  # libyaml looks ahead, and may meet its own limit before ours
        return ConfigError(TOO_DEEP, line=index + 1)
    start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
    context = f" ({error.context}{start})" if error.context else ""
    remedy = "Check the indentation, brackets and quotes."
    if "alias" in (error.context or ""):
        remedy = _QUOTE_GLOBS
    elif "escape" in (error.problem or ""):
        remedy = "Put text with a backslash in single quotes."
    elif re.match(r" *\t", lines[index]):
        remedy = "Indent with spaces, not tabs."
    return ConfigError(f"Not valid YAML: {error.problem}{context}. {remedy}", line=index + 1)
