"""YAML 1.2, read from ruamel.yaml's nodes: they have line numbers, and no object is constructed from a tag."""

import contextlib
import io
import re
from typing import Any

from ruamel import yaml
from ruamel.yaml.composer import Composer, MaxDepthExceededError

from optaxext.config._data import MAX_DEPTH, TOO_DEEP, Budget, PrefixedInteger, is_groups
from optaxext.config._nodes import ConfigError, KeyPath, Parsed, fold_key, show

_STANDARD = "tag:yaml.org,2002:"
_TAGS = ("str", "int", "float", "bool", "null", "map", "seq", "merge", "timestamp", "value")
# YAML 1.2 dropped most of these, but people still write them.
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# A bare `skip_spikes:` looks like "on" and a bare `optimizer:` like "inherit", but null means the opposite.
_SWITCHES = ("fuse", "skip_spikes", "plateau", "kahan_summation", "stochastic_rounding", "dynamic_loss_scale")
_NEVER_BLANK = {
    "optimizer": "a name or frozen",
    "rounding": "stochastic or null",
    "clip_globally": "the largest norm",
    **dict.fromkeys(_SWITCHES, "true or false"),
}
# YAML allows a tab wherever it does not indent, but ruamel.yaml does not.
_QUOTED_OR_TABS = re.compile(r"""(?m)("[^"\n]*+"|'[^'\n]*+')|(?:(?<=\S)|^(?=[ \t]*+(?:#|$))) *+\t[ \t]*+""")
_REMEDIES = {
    "alias": 'Put a glob that starts with * in quotes, as in "**/bias".',
    "escape": "Put text with a backslash in single quotes.",
    r"'\t'": "Indent with spaces, not tabs.",
}


class YamlSyntaxError(ConfigError):
    """The text is not YAML at all."""


def parse_yaml(text: str) -> Parsed:
    """Reads one YAML document. Its data is None if it has no content."""
    reader: Any = yaml.YAML(typ="safe", pure=True)
    reader.Composer, reader.max_depth = _CountingComposer, MAX_DEPTH + 1
    text = _QUOTED_OR_TABS.sub(lambda match: match[1] or " ", text)
    try:
        documents = [node for node in reader.compose_all(text) if not _is_blank(node)]
    except MaxDepthExceededError as error:
        raise ConfigError(TOO_DEEP, line=error.problem_mark.line + 1) from None
    except yaml.error.MarkedYAMLError as error:
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        remedies = (remedy for word, remedy in _REMEDIES.items() if word in error.problem + context)
        remedy = next(remedies, "Check the indentation, brackets and quotes.")
        line = error.problem_mark.line + 1
        raise YamlSyntaxError(f"Not valid YAML: {error.problem}{context}. {remedy}", line=line) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise YamlSyntaxError(f"YAML allows no character {chr(error.character)!r}. Remove it.", line=line) from None
    if len(documents) > 1:
        raise ConfigError("A second document starts here. Keep one config in a file.", line=_line(documents[1]))
    found = Parsed(None, {}, [])
    return found._replace(data=_value(documents[0], (), found, Budget())) if documents else found


def write_yaml(config: dict[str, Any]) -> str:
    writer, stream = yaml.YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer, writer.default_flow_style, writer.width = _Representer, False, 2**20
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(config, stream)
    return stream.getvalue()


class _CountingComposer(Composer):
    """Counts values as it parses, so that a file past the limit is refused before the rest is read."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.budget, self.warn_double_anchors = Budget(), False

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.budget.spend(0 if index is None else 1)  # a key has no index
        return super().compose_node(parent, index)


class _Representer(yaml.SafeRepresenter):
    """Writes what readers of YAML 1.1 and 1.2 agree on."""

    def represent_data(self, data: Any) -> Any:
        if isinstance(data, str) and (data.lower() in _FLAGS or not data.isidentifier()):
            return self.represent_scalar(_STANDARD + "str", data, style='"')
        if isinstance(data, float):
            return self.represent_scalar(_STANDARD + "float", re.sub(r"^(-?\d+)e", r"\1.0e", repr(data)))
        return super().represent_data(data)


def _value(node: Any, path: KeyPath, found: Parsed, budget: Budget) -> Any:
    budget.spend(path=path)
    if node.tag.removeprefix(_STANDARD) not in _TAGS:
        problem = f"The tag {show(node.tag)} is not allowed: a config holds plain data. Use config.register."
        raise ConfigError(problem, path, _line(node))
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, (*path, index), found, budget) for index, item in enumerate(node.value)]
    return _mapping(node, path, found, budget)


def _mapping(node: Any, path: KeyPath, found: Parsed, budget: Budget) -> dict[str, Any]:
    """Reads a mapping, and adds the lines of its keys and its blank values to `found`."""
    mapping: dict[str, Any] = {}
    for key, child in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"A key must be plain text. {_REMEDIES['alias']}", path, _line(key))
        name = key.value
        if node.flow_style and _is_blank(child) and not key.style:
            name = name.removesuffix(":")  # in {a:}, ruamel.yaml leaves the colon on the key
        inner = (*path, name)
        if inner in found.lines:
            raise ConfigError(
                f"Duplicate key, first given on line {found.lines[inner]}. Remove one.", inner, _line(key)
            )
        found.lines[inner] = _line(key)
        if _is_blank(child) and not is_groups(path):
            if wanted := _NEVER_BLANK.get(fold_key(name)):
                raise ConfigError(f"The value is missing. Write {wanted}, or remove the key.", inner, _line(key))
            found.blanks.append(inner)
        if key.tag == _STANDARD + "merge":
            _merge(mapping, child, inner, found, budget)
        else:
            mapping[name] = _value(child, inner, found, budget)
    return mapping


def _merge(mapping: dict[str, Any], node: Any, path: KeyPath, found: Parsed, budget: Budget) -> None:
    """Adds the entries of `<<: *anchor`, or of a list of anchors, that `mapping` does not have yet."""
    budget.spend(path=path)
    for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        merged = Parsed(None, {}, [])
        entries = _value(source, path, merged, budget)
        if not isinstance(entries, dict):
            raise ConfigError(f"Only mappings can be merged, got {show(entries)}.", path, found.lines[path])
        for blank in merged.blanks:
            found.blanks.append(path[:-1] + blank[len(path) :])
        for key, value in entries.items():
            mapping.setdefault(key, value)


def _scalar(node: Any) -> Any:
    """Reads a number as Python does, so that 010 is ten. A date stays text."""
    kind, text = node.tag.removeprefix(_STANDARD), node.value
    if kind == "str" and (node.style or node.ctag.handle):
        return text
    if kind == "int" and re.fullmatch(r"[-+]?0(x(_?[0-9a-fA-F])+|o(_?[0-7])+|b(_?[01])+)", text):
        return PrefixedInteger(text)
    if kind in ("int", "float") or re.match(r"[-+]?\.[0-9]", text):  # ruamel.yaml takes .5e3 for text
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(re.sub(r"\.(?=[iInN])", "", text))  # .inf and .nan
    return None if kind == "null" else _FLAGS.get(text.lower(), text)


def _is_blank(node: Any) -> bool:
    return node.value == "" and not node.style


def _line(node: Any) -> int:
    return node.start_mark.line + 1
