"""Arguments that name no factory: numbers and flags, selectors, masks, dtypes and settings such as `Axes`."""

import collections.abc
import contextlib
import dataclasses
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from optaxext._tree.axes import ROLES, Axes, AxesRules, InferredAxes, matrices, role_of, with_role
from optaxext._tree.checks import check_positive, check_range, is_traced
from optaxext._tree.masks import masked_paths, require_mask_fits
from optaxext._tree.paths import Leaves
from optaxext.config._hints import spelling
from optaxext.config._nodes import Node, blaming, show
from optaxext.config._registry import is_name

# Optax checks next to nothing, so a slip in these would show only as a NaN.
_FRACTIONS = re.compile(r"b[123]|momentum|decay|rho")
_CLIP_LIMITS = re.compile(r"max_norm|max_delta|clipping(_threshold)?|l2_norm_clip")
_NOT_NEGATIVE = re.compile(r"eps.*|weight_decay.*|\w+_(steps|value)|value")


def accepted_types(parameter: inspect.Parameter) -> set[Any]:
    """Lists the classes that the annotation allows, or failing that the default. An empty set allows anything."""
    accepted = _alternatives(parameter.annotation)
    if isinstance(parameter.default, bool):
        return {bool} | accepted & {types.NoneType}
    if accepted & {inspect.Parameter.empty, Any, object} or any(not isinstance(each, type) for each in accepted):
        # A default of 1 does not say that 0.5 is wrong.
        guess = float if type(parameter.default) is int else type(parameter.default)
        return {guess, types.NoneType} if guess in (float, str) else set()
    return accepted | {types.NoneType} if parameter.default is None else accepted


def reader_by_type(parameter: inspect.Parameter) -> Callable[[Node], Any] | None:
    """Finds the reader for a parameter that takes a selector, `Axes`, or other settings such as `Plateau`."""
    kinds = _alternatives(parameter.annotation) | {type(parameter.default)}
    if re.search(r"\bSelector\b|re\.Pattern\[str\] \|", str(parameter.annotation)):
        return lambda node: read_selector(node, takes_axis="tuple" in str(parameter.annotation))
    if Axes in kinds:
        return read_axes
    for kind in kinds:
        if dataclasses.is_dataclass(kind) and isinstance(kind, type) and kind.__module__.startswith("optaxext."):
            return lambda node: None if is_off(node) else read_settings(node, kind)
    return None


def read_typed(node: Node, accepted: set[Any]) -> Any:
    """Reads the value of `node`, which must be of one of the `accepted` classes."""
    value = node.value
    takes_number = bool(accepted & {int, float})
    takes_list = any(issubclass(each, collections.abc.Iterable) for each in accepted if _is_container(each))
    if not (takes_number or takes_list or accepted & {bool, str}):
        return value
    if value is None and types.NoneType in accepted:
        return None
    if value is None and str in accepted:
        return "none"  # the keyword, which was read as null
    if isinstance(value, list | dict) and takes_list:
        return value
    if isinstance(value, str) and str in accepted:
        return value
    if takes_number:
        return read_number(node, whole=float not in accepted)
    if bool in accepted and isinstance(value, bool):
        return value
    if bool in accepted:
        raise node.mismatch("true or false", "Write one of those, without quotes.")
    raise node.mismatch("text" if str in accepted else "a list or a mapping")


def read_number(node: Node, *, whole: bool = False) -> int | float:
    value = node.value
    if is_traced(value):
        return value
    if isinstance(value, list) and len(value) == 1 and type(value[0]) in (int, float):
        raise node.mismatch("a number", f"Write {value[0]}, without the brackets.")
    if isinstance(value, bool) or not isinstance(value, int | float):
        remedy = "Write it like 1000, 0.001 or 1e-3, without quotes, commas or units." if isinstance(value, str) else ""
        raise node.mismatch("a whole number" if whole else "a number", remedy)
    if whole and value != int(value):
        raise node.mismatch("a whole number")
    return int(value) if whole else value


def read_dtype(node: Node, family: type) -> str:
    if not isinstance(node.value, str):
        raise node.mismatch("the name of a dtype", "Write bfloat16, say.")
    name, known = node.value.lower().rpartition(".")[2], ("bfloat16", "float16", "float32", "float64")
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if jnp.issubdtype(jnp.dtype(name), family):
            return name
    raise node.mismatch("a floating-point dtype", spelling(name, known) or f"Write one of {', '.join(known)}.")


def read_axis_name(node: Node) -> tuple[str, ...]:
    return tuple(read_typed(name, {str}) for name in (node.elements() if isinstance(node.value, list) else [node]))


def read_boundaries(node: Node) -> dict[int, Any]:
    scales = {}
    for key, scale in node.entries("a mapping from step to factor").items():
        with blaming(scale, {}):
            step = int(read_number(scale.holding(float(key)), whole=True))
        if step in scales:
            raise scale.error(f"Duplicate key: step {step} is given twice. Remove one.")
        scales[step] = read_number(scale)
    return scales


def check_optax_range(owner: str, name: str, node: Node) -> None:
    with blaming(node, {}):
        if _CLIP_LIMITS.fullmatch(name) or (name == "threshold" and "clip" in owner):
            check_positive(name, node.value, hint="A limit of 0 makes every update 0. To turn the clip off, remove it.")
        elif _FRACTIONS.fullmatch(name):
            check_range(name, node.value, 0, 1, ends="[)" if name.startswith("b") else "[]")
        elif _NOT_NEGATIVE.fullmatch(name):
            check_range(name, node.value, 0)


def read_selector(node: Node, *, takes_axis: bool = False) -> Any:
    """Reads a selector. With `takes_axis`, a list may hold whole numbers too, as in ["blocks/**", 0]."""
    if isinstance(node.value, list) and node.value:
        return tuple(read_selector(part, takes_axis=takes_axis) for part in node.elements())
    if takes_axis and type(node.value) is int:
        return node.value
    if isinstance(node.value, dict) and node.value:
        (kind, child), *others = node.fields(("regex", "matrices"), "a selector").items()
        if others:
            raise node.error("A selector has one key. To pick what either does, write a list of two.")
        return _read_regex(child) if kind == "regex" else matrices(read_axes(child))
    if not (isinstance(node.value, str) and node.value):
        raise node.mismatch("a selector", 'Write a glob such as "**/kernel", {regex: ...}, or a list of these.')
    return node.value


def read_mask(node: Node) -> Any:
    """Reads a mask, which is a selector or a tree of booleans."""
    flags = Leaves.of(node.value).nodes.values()
    return node.value if flags and all(isinstance(flag, bool) for flag in flags) else read_selector(node)


def read_optax_mask(node: Node) -> Any:
    """Reads a mask into the function from parameters to booleans that Optax takes."""
    mask = read_mask(node)

    def flags(params: optax.Params) -> Any:
        leaves = Leaves.of(params)
        require_mask_fits("weight_decay_mask", mask, leaves)
        chosen = masked_paths("weight_decay_mask", mask, leaves)
        return leaves.only({path: path in chosen for path in leaves.arrays})

    return flags


@dataclasses.dataclass(frozen=True)
class GivenAxes:
    """Holds the `axes` that were passed to `build`, which need no reading."""

    rules: AxesRules


def read_axes(node: Node) -> AxesRules:
    """Reads one `Axes`, a mapping from glob to `Axes`, or a list of `Axes` that each have a `select`."""
    if isinstance(node.value, GivenAxes):
        return node.value.rules
    if isinstance(node.value, list):
        rules: dict[Any, Axes] = {}
        for rule in node.elements():
            if (select := rule.get("select")) is None:
                raise rule.mismatch("a rule with a select", 'Write, say, {select: "blocks/**", stack: 0}.')
            rules.setdefault(read_selector(select), read_settings(rule.without("select"), Axes))
        return rules
    if isinstance(node.value, dict) and any(isinstance(value, dict) for value in node.value.values()):
        rules = {glob: _read_rule(rule.holding(_mapping(rule))) for glob, rule in node.entries().items()}
        is_inferred = all(role_of(rule, glob, None) and "*" not in glob for glob, rule in rules.items())
        return InferredAxes(rules) if is_inferred else rules
    return read_settings(node, Axes)


def _read_rule(node: Node) -> Axes:
    """Reads the `Axes` of one rule. If it came from `infer_axes`, it has its leaf's role too."""
    if (role := node.get("role")) is None:
        return read_settings(node, Axes)
    if role.value not in ROLES:
        raise role.mismatch("a role", f"Write one of {', '.join(ROLES)}.")
    return with_role(read_settings(node.without("role"), Axes), role.value)


def read_settings(node: Node, kind: type) -> Any:
    """Makes an instance of `kind`, a class that checks its own arguments, at a key that implies the class."""
    arguments = switch_arguments(node, kind.__name__).fields(list(inspect.signature(kind).parameters), kind.__name__)
    with blaming(node, arguments):
        return kind(**{name: argument.value for name, argument in arguments.items()})


def is_off(node: Node | None) -> bool:
    return node is None or node.value is None or node.value is False


def switch_arguments(node: Node, name: str) -> Node:
    """Returns the arguments at a key that implies `name`. Both `true` and the name itself stand for the defaults."""
    if node.value is True or is_name(node.value, name):
        return node.holding({})
    if not isinstance(node.value, dict):
        raise node.mismatch(f"true, false or the arguments of {name}")
    written = node.get("name")
    return node.without("name") if written and is_name(written.value, name) else node


def _mapping(rule: Node) -> dict[str, Any]:
    # A TOML writer moves other values ahead of the tables, which would reorder the rules.
    if not isinstance(rule.value, dict):
        raise rule.mismatch("the arguments of Axes, since its neighbours are rules", 'Put a default under "**".')
    return rule.value


def _read_regex(node: Node) -> re.Pattern[str]:
    if not isinstance(node.value, str):
        raise node.mismatch("a regular expression")
    try:
        return re.compile(node.value)
    except (re.error, RecursionError, OverflowError) as error:
        raise node.error(f"{show(node.value)} is no regular expression: {error}. A glob needs no regex key.") from None


def _alternatives(annotation: Any) -> set[Any]:
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(_alternatives, typing.get_args(annotation)))
    if origin is typing.Literal:
        return set(map(type, typing.get_args(annotation)))
    return {origin or annotation}


def _is_container(kind: type) -> bool:
    """Arrays can be iterated too, but an argument that takes an array takes a number."""
    return kind is not str and kind.__module__ in ("builtins", "collections.abc")
