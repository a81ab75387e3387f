"""What a type of state says of itself. Metrics, reports, checkpoints and importers ask here, and know no types."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from optaxext._tree.boxes import is_box, unbox
from optaxext._tree.memory import on_device

State = TypeVar("State")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForWrappers:
    """What a transformation around this one must know."""

    # Only for a wrapper that can hold a step back. From its state before and after a call: whether `inner` stepped.
    did_step: Callable[[Any, Any], Any] | None = None
    rounds: bool = False  # it lands weights on their dtype's numbers, so whatever scales an update must come first
    may_round: bool = False  # the same, unless its settings or `rounding_left_to_later` say otherwise
    reads_window: bool = False  # it needs to know what window an enclosing accumulator has closed


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForReports:
    """What metrics, `describe`, the warnings and the averaged weights read. No update depends on it."""

    rate_factor: Callable[[Any], Any] = lambda state: 1  # multiplies its rate, or else the rates inside
    metrics: Callable[[Any], Mapping[str, jax.Array]] = lambda state: {}
    readings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what `monitor` has it report, by dtype
    ramps: bool = False  # it scales updates by a schedule, which a later optimizer would cancel
    # The weights to evaluate, by path, from the state and the parameters by path.
    averages: Callable[[Any, Mapping[str, Any]], Mapping[str, jax.Array]] | None = None
    # For `describe`: {topic: {path: value}}, from the state and the parameters by path.
    notes: Callable[[Any, Mapping[str, Any]], Mapping[str, Mapping[str, Any]]] = lambda state, params: {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForResuming:
    """What a restore, an import or a restart reads. A string is a glob, of a field or of "field/path" within one."""

    whole: tuple[str, ...] = ()  # hold a tree that is neither an inner state nor kept by parameter
    optional: bool = False  # it may start fresh in mid-run, as may any wrapper that keeps only scalars
    first: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what `init` fills in; the first match holds
    clocks: tuple[str, ...] = ()  # the number of steps, for a schedule. Beside `mirrors`, `count` is that number too
    restart: tuple[str, ...] = ()  # at zero, its schedules start again, and nothing else does
    settings: tuple[str, ...] = ()  # come from the new optimizer
    records: tuple[str, ...] = ()  # like the rate, no later update reads them
    expendable: tuple[str, ...] = ()  # a restore that has no place for them loses nothing worth a warning
    layouts: tuple[str, ...] = ()  # each starts again if a setting changes its shapes
    filled: tuple[str, ...] = ()  # how many micro-batches are in the open window
    scales_gradients: bool = False  # a buffer around it holds gradients that are multiplied by its scale
    corrections: tuple[str, ...] = ()  # at zero, a bias correction starts again


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """A state's structure, which everyone reads, and a section for each kind of reader.

    Strings name fields of the state. Functions get the state without Flax's boxes, except where they pack it.
    """

    name: str = ""  # its key in checkpoints; by default the name of its class
    foreign: bool = False  # another library's, so none of our transformations reads it
    mirrors: tuple[str, ...] = ()  # hold an array for each parameter
    buffers: tuple[str, ...] = ()  # those of `mirrors` that hold gradients, as any optimizer would need them to
    inner: tuple[str, ...] = ()  # hold the state of a wrapped transformation
    is_extension: bool = False  # it adds fields to the state that holds it; see `extensions`
    groups: str | None = None  # maps the names of groups to their states
    rate: str | None = None  # the learning rate of the latest update
    factors_small: bool = False  # it has rows and columns for a matrix of any size, unless the user gave a `min_size`
    unpack: Callable[[Any], Any] | None = None  # gives the state that this one stores in another layout
    repack: Callable[[Any, Any], Any] | None = None  # gives this state, holding the values of an unpacked one
    wrappers: ForWrappers = ForWrappers()
    reports: ForReports = ForReports()
    resuming: ForResuming = ForResuming()

    def with_facts(self, **facts: Any) -> "Description":
        """Returns a copy with these facts. Each goes to the section that has a field of its name."""
        for section in ("wrappers", "reports", "resuming"):
            old = getattr(self, section)
            own = {field.name: facts.pop(field.name) for field in dataclasses.fields(old) if field.name in facts}
            facts[section] = dataclasses.replace(old, **own)
        return dataclasses.replace(self, **facts)


_by_type: dict[type, Description] = {}
_by_name: dict[str, Description] = {}


def describes(name: str = "", **facts: Any) -> Callable[[type[State]], type[State]]:
    """A class decorator that gives a NamedTuple its `Description`."""

    def register(kind: type[State]) -> type[State]:
        description = Description(name=name or kind.__name__).with_facts(**facts)
        _by_type[kind] = _by_name[description.name] = description
        return kind

    return register


def describe_further(kind: type, **facts: Any) -> None:
    """Adds facts to the description that a class already has."""
    description = _by_type[kind].with_facts(**facts)
    _by_type[kind] = _by_name[description.name] = description


def describe_by_name(name: str, **facts: Any) -> None:
    """Adds what checkpoints and importers need to know of another library's state, which it may not export."""
    _by_name[name] = description_named(name).with_facts(name=name, **facts)


def stored_name(state: Any) -> str:
    """The name that checkpoints know this state by."""
    return description_of(state).name or type(state).__name__


def description_of(node: Any) -> Description:
    """Looks up the description of a state or of its class. Anything else gets one that says nothing."""
    return _by_type.get(node if isinstance(node, type) else type(node), _UNKNOWN)


def description_named(name: str) -> Description:
    """Looks up a description by the name that checkpoints know the state by."""
    return _by_name.get(name, _UNKNOWN)


def described_types() -> list[type]:
    return list(_by_type)


def is_described(node: Any) -> bool:
    return type(node) in _by_type


def is_optaxext_state(node: Any) -> bool:
    return is_described(node) and not description_of(node).foreign


def outermost(tree: Any, test: Callable[[Any], Any] = is_described) -> list[Any]:
    """The nodes that pass `test` and lie in no other that does, in order."""
    return [node for node in jax.tree.leaves(tree, is_leaf=lambda node: bool(test(node))) if test(node)]


def all_states(tree: Any) -> Iterator[Any]:
    """Every described state at any depth, each before those inside it."""
    for state in outermost(tree):
        yield state
        yield from all_states(tuple(state))


def map_own(function: Callable[..., Any], state: Any, *others: Any) -> Any:
    """`jax.tree.map` over the arrays or boxes of a state and its extension. Inner states are the last tree's."""

    def visit(*nodes: Any) -> Any:
        if not is_described(nodes[0]):
            return function(*nodes)
        state, fields = nodes[0], []
        for name, same in zip(state._fields, zip(*nodes, strict=True), strict=True):
            is_inner = name in description_of(state).inner and not description_of(same[0]).is_extension
            fields.append(same[-1] if is_inner else map_own(function, *same))
        return state._make(fields)

    return jax.tree.map(visit, state, *others, is_leaf=lambda node: is_box(node) or is_described(node))


def bare(state: State) -> State:
    """The state without Flax's boxes. Inner states keep theirs, since Optax wants them where the parameters do."""
    return map_own(unbox, state)


def scalars_of(state: Any) -> Any:
    """Like `bare`, and brings the small fields to the device if `offload` has them in host memory."""
    large = {*description_of(state).mirrors, *description_of(state).inner}

    def brought(node: Any) -> Any:
        return scalars_of(node) if is_described(node) else on_device(node)

    fields = bare(state)._asdict()
    for name in fields.keys() - large:
        fields[name] = jax.tree.map(brought, fields[name], is_leaf=is_described)
    return state._make(fields.values())


def has_stepped(old: Any, new: Any) -> Any:
    """Whether the call that turned the state `old` into `new` reached an optimizer, or was held back on every way."""

    def can_hold_back(node: Any) -> bool:
        return description_of(node).wrappers.did_step is not None

    flags = []
    for before, after in zip(outermost(old, can_hold_back), outermost(new, can_hold_back), strict=True):
        did_step: Any = description_of(before).wrappers.did_step
        flags.append(did_step(bare(before), bare(after)) & has_stepped(tuple(before), tuple(after)))
    return jnp.any(jnp.stack(flags)) if flags else True


def is_packed(node: Any) -> bool:
    """Whether this state stores another in a layout of its own, as that of `fuse` does."""
    return description_of(node).unpack is not None


def unpack(tree: Any) -> Any:
    """Replaces each outermost packed state in `tree` by the one that it stores."""

    def visit(node: Any) -> Any:
        function = description_of(node).unpack
        return function(node) if function else node

    return jax.tree.map(visit, tree, is_leaf=is_packed)


def repack(like: Any, unpacked: Any) -> Any:
    """The inverse of `unpack`: the values of `unpacked`, laid out as they are in `like`."""

    def visit(node: Any, values: Any) -> Any:
        function = description_of(node).repack
        return function(node, values) if function else values

    return jax.tree.map(visit, like, unpacked, is_leaf=is_packed)


_UNKNOWN = Description(foreign=True)
