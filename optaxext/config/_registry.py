"""The names that a config may use. Nothing is ever imported by name."""

import dataclasses
import functools
import inspect
import re
import unicodedata
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Literal

import optax

from optaxext import presets, schedules
from optaxext._links.clip_by_rms import clip_by_rms
from optaxext._links.factored_moments import scale_by_factored_moments
from optaxext._links.kahan import kahan_summation
from optaxext._links.parameter_rms import scale_by_parameter_rms
from optaxext._links.stochastic_rounding import stochastic_rounding
from optaxext._links.warmup import scale_by_warmup
from optaxext._optimizers.adafactor import adafactor
from optaxext._wrappers.accumulate.rules import AngleThreshold, GradientDirection, NoiseScale
from optaxext._wrappers.accumulate.transformation import accumulate
from optaxext._wrappers.fuse.transformation import fuse
from optaxext._wrappers.partition.transformation import partition
from optaxext._wrappers.skip_spikes import skip_spikes
from optaxext.config._nodes import Node, show, suggest

Kind = Literal["transformation", "schedule", "rule"]

_TRANSFORMATIONS: tuple[Callable[..., Any], ...] = (
    accumulate,
    adafactor,
    clip_by_rms,
    fuse,
    kahan_summation,
    partition,
    scale_by_factored_moments,
    scale_by_parameter_rms,
    scale_by_warmup,
    skip_spikes,
    stochastic_rounding,
)
_RULES = {"angle_threshold": AngleThreshold, "gradient_direction": GradientDirection, "noise_scale": NoiseScale}
_UNANNOTATED = ("scale_by_factored_rms", "dog", "dowg")
# These take Python functions or special parameter trees, or need one rate in two places.
_NEEDS_CODE = re.compile(
    r"inject_|stateless|conditionally_|measure_|snapshot|lookahead|named_chain|multi_transform|partition"
    r"|selective_transform|with_extra_args|sam$|schedule_free$"
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A factory that a config can name. A registered one has no `kind`: what it returns decides."""

    name: str
    factory: Callable[..., Any]
    kind: Kind | None
    source: Literal["ours", "optax", "contrib", "registered"]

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
    def takes_any_key(self) -> bool:
        return any(each.kind is each.VAR_KEYWORD for each in self.signature.parameters.values())

    @property
    def required(self) -> list[str]:
        return [name for name, each in self.parameters.items() if each.default is each.empty]


_registered: dict[str, Entry] = {}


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
        name: Any name that is neither ours nor Optax's. Registering it again replaces the earlier factory.
        factory: A function or a class.
    """
    if not (isinstance(name, str) and _fold(name)):
        raise ValueError(f"name must be text that is not empty, got {name!r}. Call register(name, factory).")
    if not callable(factory):
        raise ValueError(f"factory must be a function or a class, got {show(factory)}. Pass the one that makes it.")
    taken = _built_in().get(_fold(name))
    if (taken is not None and taken.source != "contrib") or _fold(name) in ("frozen", "none", "null"):
        raise ValueError(f"The name {name!r} is built in, and configs rely on its meaning. Choose another.")
    _registered[_fold(name)] = Entry(name, factory, None, "registered")


def look_up(node: Node, kinds: tuple[Kind, ...]) -> Entry:
    """The entry that `node` names, which must be of one of these kinds."""
    if not isinstance(node.value, str):
        raise node.mismatch("a name")
    entry = _find(node.value)
    wanted = " or ".join(kinds).replace("transformation", "optimizer or transformation")
    if entry is None:
        names = [each.name for each in (*_built_in().values(), *_registered.values()) if each.kind in (*kinds, None)]
        nearest = suggest(node.value, [*names, "frozen"] if "transformation" in kinds else names)
        nearest = nearest or suggest(node.value.rpartition(".")[2], names)
        raise node.error(
            f"Unknown {wanted} {show(node.value)}. {nearest}"
            "A name is one of ours, one of Optax's, or one given to config.register; never an import path."
        )
    if entry.kind not in (*kinds, None):
        raise node.error(f"{entry.name} is a {entry.kind}, and no {wanted}. Name one of those here.")
    return entry


def is_name(value: Any, name: str) -> bool:
    """Whether `value` spells `name`."""
    return isinstance(value, str) and _fold(value) == _fold(name)


def is_known(name: str) -> bool:
    return _find(name) is not None


def _find(name: str) -> Entry | None:
    return _registered.get(_fold(name)) or _built_in().get(_fold(name))


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).lower())


@functools.cache
def _built_in() -> dict[str, Entry]:
    """Each entry under its bare name, unless an earlier one has that, and under each prefix."""
    entries: dict[str, Entry] = {}
    for entry, prefixes in (*_ours(), *_from_optax(optax, "optax"), *_from_optax(optax.contrib, "contrib")):
        for name in (entry.name, entry.name.removesuffix("_schedule") if entry.kind == "schedule" else entry.name):
            for prefix in ("", *prefixes):
                entries.setdefault(_fold(prefix + name), dataclasses.replace(entry, name=prefix + name))
    return entries


def _ours() -> Iterator[tuple[Entry, tuple[str, ...]]]:
    roots = ("ox.", "optaxext.")
    for factory in _TRANSFORMATIONS:
        yield Entry(factory.__name__, factory, "transformation", "ours"), roots
    for name, rule in _RULES.items():
        yield Entry(name, rule, "rule", "ours"), roots
    for name in presets.__all__:
        prefixes = tuple(f"{root}presets." for root in ("", *roots))
        yield Entry(name, getattr(presets, name), "transformation", "ours"), prefixes
    for name in schedules.__all__:
        prefixes = tuple(f"{root}schedules." for root in ("", *roots))
        yield Entry(name, getattr(schedules, name), "schedule", "ours"), prefixes


def _from_optax(module: ModuleType, source: Literal["optax", "contrib"]) -> Iterator[tuple[Entry, tuple[str, ...]]]:
    prefixes = ("optax.",) if source == "optax" else ("contrib.", "optax.contrib.")
    for name, factory in vars(module).items():
        is_function = inspect.isfunction(factory) or isinstance(factory, functools.partial)
        if not is_function or name.startswith("_") or _NEEDS_CODE.match(name):
            continue
        if name in _UNANNOTATED or "GradientTransformation" in str(inspect.signature(factory).return_annotation):
            yield Entry(name, factory, "transformation", source), prefixes
        elif name in vars(optax.schedules):
            yield Entry(name, factory, "schedule", source), (*prefixes, "optax.schedules.")
