"""A parameter group's settings, and which leaves belong to it."""

import dataclasses
import difflib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeVar

import jax
import optax

from optaxext._protocol.data_clock import DATA_CLOCKS
from optaxext._protocol.wrapping import as_transformation
from optaxext._tree.boxes import unbox
from optaxext._tree.checks import check_choice, check_range, check_rate
from optaxext._tree.dtypes import Scalar
from optaxext._tree.paths import Leaves, lookup_by_prefix, quote_paths
from optaxext._tree.selectors import Selector, check_selector, matches, require_match, select, show_selector
from optaxext._wrappers.partition.plateau import Plateau

Settings = TypeVar("Settings")


def _explaining_unknown_keywords(kind: type[Settings]) -> type[Settings]:
    """A class decorator. A keyword that `Group` lacks is usually meant for its optimizer, so the error says how."""
    plain_init, fields = kind.__init__, list(kind.__annotations__)

    @functools.wraps(plain_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        for name, value in kwargs.items():
            if name in fields:
                continue
            if close := difflib.get_close_matches(name, fields, n=1, cutoff=0.8):
                raise TypeError(f"Group takes no {name}. Did you mean {close[0]}?")
            raise TypeError(
                f"Group takes no {name}. If it is a setting of the optimizer, bind it first: "
                f"Group(functools.partial(optimizer, {name}={value!r:.40}), learning_rate=rate)."
            )
        plain_init(self, *args, **kwargs)

    kind.__init__ = init  # type: ignore[method-assign]
    return kind


@_explaining_unknown_keywords
@dataclasses.dataclass(frozen=True)
class Group:
    """Some parameters, and how `partition` trains them.

    ```python
    import functools, optax, optaxext as ox

    frozen = ox.Group(None, "encoder/**")
    ready = ox.Group(optax.adam(1e-3), "**/embedding")
    rest = ox.Group(functools.partial(ox.adafactor, momentum=0.9), learning_rate=1e-2)
    ```

    Args:
        optimizer: A transformation; or, with `learning_rate`, a function that makes one from a rate; or None, which
            freezes the group.
        select: A selector. One group may omit it, and takes the leaves that no other group selects.
        learning_rate: A number or a schedule.
        grad_weight: Multiplies the gradients, before `clip_norm`. Adam and Adafactor cancel it: change their rate.
        clock: What the schedule counts: the group's own "step"s, finished "epoch"s, or each micro-"batch" or "token"
            of `weight` that has come in. Under `accumulate`, those two are read at the middle of the window.
        plateau: Cuts the rate when the loss given to `end_epoch` stalls.
        window_power: The rate is multiplied by the length of the enclosing `accumulate`'s window, to this power.
    """

    optimizer: optax.GradientTransformation | Callable[..., optax.GradientTransformation] | None
    select: "Selector | None" = None
    _: dataclasses.KW_ONLY
    learning_rate: optax.ScalarOrSchedule | None = None
    grad_weight: Scalar = 1.0
    clock: Literal["step", "epoch", "batch", "token"] = "step"
    plateau: Plateau | None = None
    window_power: Scalar = 0.0

    def __post_init__(self) -> None:
        if self.select is not None:
            check_selector("select", self.select)
        if self.learning_rate is not None:
            check_rate("learning_rate", self.learning_rate)
        check_range("grad_weight", self.grad_weight, 0)
        check_choice("clock", self.clock, ("step", "epoch", *DATA_CLOCKS))
        check_range("window_power", self.window_power, 0, hint="Pass 0.5 for the root of the window, say.")
        if not isinstance(self.plateau, Plateau | None):
            raise ValueError(f"plateau must be a Plateau or None, got {self.plateau!r}. Pass Plateau(factor=0.5), say.")
        if self.optimizer is not None:
            _check_optimizer(self)


def optimizer_at(group: Group, rate: Scalar | None) -> optax.GradientTransformationExtraArgs:
    """The group's transformation, made for this rate if the group has a factory."""
    if rate is None or not callable(group.optimizer):
        return as_transformation("optimizer", group.optimizer)
    return as_transformation("What optimizer returns", group.optimizer(rate))


def check_groups(groups: Mapping[str, Group], labels: Any) -> None:
    if not (isinstance(groups, Mapping) and groups):
        raise ValueError(f'groups must map names to groups, got {groups!r}. Pass, say, {{"all": Group(optimizer)}}.')
    for name, group in groups.items():
        if not (isinstance(name, str) and name):
            raise ValueError(f"Each key of groups must be a name, got {name!r}. Pass a string that is not empty.")
        if not isinstance(group, Group):
            raise ValueError(f'groups["{name}"] must be a Group, got {group!r}. Pass Group(optimizer, selector).')
    selecting = [name for name, group in groups.items() if group.select is not None]
    if labels is not None and selecting:
        raise ValueError(f"labels is given, and so is select in {quote_paths(selecting)}. Use one or the other.")
    if labels is None and len(groups) - len(selecting) > 1:
        rest = quote_paths(name for name in groups if name not in selecting)
        raise ValueError(f"Only one group may omit select and take the rest, but {rest} do. Give the others one.")


def assign(groups: Mapping[str, Group], labels: Any, params: Leaves) -> dict[str, list[str]]:
    """The trainable paths of each group."""
    if labels is None or not params.arrays:
        names = {path: _first_match(groups, path, leaf) for path, leaf in params.arrays.items()}
    else:
        nodes = _label_nodes(labels, params)
        names = {path: unbox(lookup_by_prefix(nodes, path)) for path in params.arrays}
    if orphans := [path for path, name in names.items() if name is None]:
        remedy = "Add a group with no select to take the rest." if labels is None else "Add them to labels."
        raise ValueError(f"No group takes {quote_paths(orphans)}. {remedy} Group(None) freezes its leaves.")
    members: dict[str, list[str]] = {name: [] for name in groups}
    for path, name in names.items():
        require_group(f'The label of "{path}"', name, groups)
        members[str(name)].append(path)
    return members


def require_members(groups: Mapping[str, Group], labels: Any, params: Leaves) -> None:
    """Raises if a group's selector gets it no leaf. Labels may leave a group empty, as in `optax.partition`."""
    if labels is not None or params.stands_for_any:
        return
    leaves = params.selectable
    winners = {_first_match(groups, path, leaf) for path, leaf in leaves.items() if leaf is not None}
    elsewhere = {path: None for path, leaf in leaves.items() if leaf is None}
    for name, group in groups.items():
        if group.select is not None:
            require_match(f'Group "{name}"', group.select, leaves)
            if name not in winners and not select(group.select, elsewhere):
                raise ValueError(
                    f'Group "{name}" gets nothing: earlier groups take all that {show_selector(group.select)} '
                    "selects. The first match wins, so move it up."
                )


def require_group(owner: str, name: Any, known: Collection[str]) -> None:
    """Raises unless `name` is one of the `known` groups."""
    if not (isinstance(name, str) and name in known):
        close = difflib.get_close_matches(str(name), known, n=1)
        remedy = f'Did you mean "{close[0]}"?' if close else "Use one of those."
        raise ValueError(f"{owner} names the group {name!r}, but there are only {quote_paths(known)}. {remedy}")


def _check_optimizer(group: Group) -> None:
    is_factory = callable(group.optimizer) and not hasattr(group.optimizer, "update")
    if is_factory and group.learning_rate is None:
        raise ValueError(
            f"optimizer is the function {getattr(group.optimizer, '__name__', group.optimizer)}, so the Group needs a "
            "learning_rate. Pass one, or call the function yourself, as in optax.adam(1e-3)."
        )
    # Building it now reports a bad setting here, not at the first step.
    optimizer_at(group, 1e-3 if callable(group.learning_rate) else group.learning_rate)
    if not is_factory and group.learning_rate is not None:
        raise ValueError(
            "learning_rate is given, but optimizer is a ready transformation with a rate of its own. "
            "Pass the function that makes it: Group(optax.adam, learning_rate=1e-3)."
        )
    if not is_factory and group.clock != "step":
        raise ValueError(
            f'clock="{group.clock}" needs a schedule to read. Pass Group(optax.adam, learning_rate=schedule, ...).'
        )


def _first_match(groups: Mapping[str, Group], path: str, leaf: Any) -> str | None:
    rest = None
    for name, group in groups.items():
        if group.select is None:
            rest = name
        elif matches(group.select, path, leaf):
            return name
    return rest


def _label_nodes(labels: Any, params: Leaves) -> dict[str, Any]:
    # An Equinox module full of labels is callable too.
    is_function = callable(labels) and not any(isinstance(leaf, str) for leaf in jax.tree.leaves(labels))
    return Leaves.of(labels(jax.tree.unflatten(params.treedef, params.nodes.values())) if is_function else labels).nodes
