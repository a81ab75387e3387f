"""The names that a config may use: the public factories, found by what they return. Nothing is imported by name."""

import dataclasses
import functools
import inspect
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, Literal

import optax

import optaxext
from optaxext.config._hints import hint_for_name
from optaxext.config._nodes import Node, show

Kind = Literal["transformation", "schedule", "rule"]
Source = Literal["optaxext", "optax", "contrib", "registered"]

# This never grows: a user may have registered a name before we took it, and theirs then wins.
_RESERVED = re.compile(
    "accumulate|adafactor|anglethreshold|bigvision|bittransformer|clipbyrms|cooldown|frozen|fuse|gradientdirection"
    "|inversesqrt|kahansummation|noisescale|none|null|onecycle|optax|partition|relativestep|scalebyfactoredmoments"
    "|scalebyparameterrms|scalebywarmup|skipspikes|stochasticrounding|torch|transformers|warmup|warmuppolynomial"
)
_UNANNOTATED_IN_OPTAX = ("scale_by_factored_rms", "dog", "dowg")
# These of Optax's take Python functions or special parameter trees, or need one rate in two places.
_NEEDS_CODE = re.compile(
    r"inject_|stateless|conditionally_|measure_|snapshot|lookahead|named_chain|multi_transform|partition"
    r"|selective_transform|with_extra_args|sam$|schedule_free$"
)


@dataclasses.dataclass(frozen=True)
class NamedFactory:
    """A factory that a config can name. A registered one has no `kind`: what it returns decides."""

    name: str
    factory: Callable[..., Any]
    kind: Kind | None
    source: Source

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.factory, eval_str=True)
        except (NameError, AttributeError, TypeError, SyntaxError):
            return inspect.signature(self.factory)

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        named = self.signature.parameters.items()
        return {name: each for name, each in named if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}

    @property
    def inner_name(self) -> str | None:
        """The parameter through which a wrapper takes what it wraps. It is None for any other factory."""
        if "inner" in self.parameters:
            return "inner"
        return "tx" if self.source == "optaxext" and "tx" in self.parameters else None

    @property
    def takes_any_key(self) -> bool:
        return any(each.kind is each.VAR_KEYWORD for each in self.signature.parameters.values())

    @property
    def required(self) -> list[str]:
        return [name for name, each in self.parameters.items() if each.default is each.empty]


_registered: dict[str, NamedFactory] = {}


def register(name: str, factory: Callable[..., Any]) -> None:
    """Lets configs name a transformation, schedule or accumulation rule of your own. Call it before `load`.

    The config's keys become the factory's arguments. The group's rate goes to the one called `learning_rate` or `lr`
    (for a schedule, also `peak` or `target`), and `inner` is read as a transformation.

    ```python
    import optax, optaxext as ox

    def clipped_sgd(learning_rate, limit=1.0):
        return optax.chain(optax.clip(limit), optax.sgd(learning_rate))

    ox.config.register("clipped_sgd", clipped_sgd)
    tx = ox.config.build({"optimizer": {"name": "clipped_sgd", "limit": 0.5}, "learning_rate": 0.1})
    ```

    Args:
        name: It replaces an earlier factory of that name. Optax's names and those of optaxext 0.1 are refused.
        factory: A function or a class.
    """
    if not (isinstance(name, str) and _fold(name)):
        raise ValueError(f"name must be text that is not empty, got {name!r}. Call register(name, factory).")
    if not callable(factory):
        raise ValueError(f"factory must be a function or a class, got {show(factory)}. Pass the one that makes it.")
    taken = _built_in().get(_fold(name), NamedFactory(name, factory, None, "registered"))
    bare = taken.name.rpartition(".")[2] if taken.source == "optaxext" else name
    if taken.source == "optax" or _RESERVED.fullmatch(_fold(bare)):
        raise ValueError(f"The name {name!r} is built in, and configs rely on its meaning. Choose another.")
    _registered[_fold(name)] = NamedFactory(name, factory, None, "registered")


def look_up(node: Node, kinds: tuple[Kind, ...]) -> NamedFactory:
    """Finds the factory that `node` names, which must be of one of these kinds."""
    if not isinstance(node.value, str):
        raise node.mismatch("a name")
    entry = find(node.value)
    wanted = " or ".join(kinds).replace("transformation", "optimizer or transformation")
    if entry is None:
        names = [each.name for each in (_built_in() | _registered).values() if each.kind in (*kinds, None)]
        nearest = hint_for_name(node.value, [*names, "frozen"] if "transformation" in kinds else names)
        raise node.error(
            f"Unknown {wanted} {show(node.value)}. {nearest}"
            "A name is one of optaxext's, one of Optax's, or one given to config.register; never an import path."
        )
    if entry.kind not in (*kinds, None):
        raise node.error(f"{entry.name} is a {entry.kind}, and no {wanted}. Name one of those here.")
    return entry


def find(name: str) -> NamedFactory | None:
    return _registered.get(_fold(name)) or _built_in().get(_fold(name))


def wrapper_names() -> list[str]:
    """Lists the wrappers of optaxext and the registered ones, in alphabetical order."""
    names = []
    for entry in (_built_in() | _registered).values():
        if entry.source in ("optaxext", "registered") and "." not in entry.name and entry.inner_name:
            names.append(entry.name)
    return sorted(names)


def is_name(value: Any, name: str) -> bool:
    """Whether `value` spells `name`."""
    return isinstance(value, str) and _fold(value) == _fold(name)


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).lower())


@functools.cache
def _built_in() -> dict[str, NamedFactory]:
    """Lists each factory under each prefix, and under its bare name unless an earlier one has that."""
    modules: list[tuple[Any, Source, list[str]]] = [
        (optaxext, "optaxext", ["ox.", "optaxext."]),
        (optaxext.presets, "optaxext", ["presets.", "ox.presets.", "optaxext.presets."]),
        (optaxext.schedules, "optaxext", ["schedules.", "ox.schedules.", "optaxext.schedules."]),
        (optax, "optax", ["optax."]),
        (optax.contrib, "contrib", ["contrib.", "optax.contrib."]),
    ]
    entries: dict[str, NamedFactory] = {}
    for module, source, prefixes in modules:
        for name, factory, kind in _factories(module, source):
            for spelling in _spellings(name, prefixes, is_optax_schedule=kind == "schedule" and source != "optaxext"):
                entries.setdefault(_fold(spelling), NamedFactory(spelling, factory, kind, source))
    return entries


def _spellings(name: str, prefixes: list[str], *, is_optax_schedule: bool) -> Iterator[str]:
    """Optax's schedules may also go without their suffix, as cosine_decay does."""
    names = [name]
    if is_optax_schedule:
        names.append(name.removesuffix("_schedule"))
        prefixes = [*prefixes, "optax.schedules."]
    for prefix in ("", *prefixes):
        for each in names:
            yield prefix + each


def _factories(module: Any, source: Source) -> Iterator[tuple[str, Any, Kind]]:
    """Finds the factories in `module`, and tells their kinds by what they return."""
    is_optaxext = source == "optaxext"
    names = module.__all__ if is_optaxext else [name for name in vars(module) if not _NEEDS_CODE.match(name)]
    for name in names:
        thing = getattr(module, name)
        if is_optaxext and hasattr(thing, "observe") and thing is not optaxext.Rule:
            yield re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower(), thing, "rule"
            continue
        if name.startswith("_") or not (inspect.isfunction(thing) or isinstance(thing, functools.partial)):
            continue
        returns = inspect.signature(thing).return_annotation
        is_schedule = returns == optax.Schedule if is_optaxext else name in vars(optax.schedules)
        if "GradientTransformation" in str(returns) or name in _UNANNOTATED_IN_OPTAX:
            yield name, thing, "transformation"
        elif is_schedule:
            yield name, thing, "schedule"
