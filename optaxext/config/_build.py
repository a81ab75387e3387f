"""From a config to its transformation."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import optax

from optaxext._advice.mistakes import refuse_harmful_order
from optaxext._tree.axes import AxesRules, check_axes
from optaxext._tree.paths import Leaves
from optaxext._wrappers.partition.groups import assign, optimizer_at
from optaxext.config._calls import LOSS_SCALE
from optaxext.config._data import Budget, plain_copy
from optaxext.config._factory_calls import FactoryCall, wrap
from optaxext.config._groups import INHERITED, PARTITION_KEYS, Partition, read_partition, reader_for, wrapper_keys
from optaxext.config._nodes import Node, fold_key
from optaxext.config._registry import is_name
from optaxext.config._values import GivenAxes, is_off


def build(config: Mapping[str, Any], *, axes: AxesRules | None = None) -> optax.GradientTransformationExtraArgs:
    """Makes the transformation that `config` describes: a `partition`, inside the wrappers that it asks for.

    A group's rate goes to the one link of its optimizer that takes a rate, or to its schedule:

    - A schedule gets the rate as its `peak`, `target`, `max_rate`, `peak_value`, `init_value` or `value`, or as
      `end_value` if only that is missing. In nested schedules, the innermost ones without a peak get it. A group cannot
      set a rate while it inherits a schedule's own peak.
    - A chain of bare stages takes the rate through `scale_by_learning_rate`.
    - `presets.transformers` with a rate implies `relative_step: false`.
    - Some optimizers keep their rate to themselves: a preset other than `torch` with no rate, `bit_transformer` with
      `total_steps`, `big_vision` with its own `schedule`, and a chain that takes no rate. A plateau can only scale
      their finished updates, so it is refused together with a rounding link.

    ```python
    import optaxext as ox

    tx = ox.config.build({
        "learning_rate": 1e-2,
        "schedule": {"name": "inverse_sqrt", "warmup_steps": 100},
        "groups": {"embed": {"select": "**/embedding", "optimizer": "adam", "learning_rate": 1e-3}, "rest": {}},
        "accumulate": 4,
    })
    ```

    Args:
        config: A mapping, such as `load` returns.
        axes: For every optimizer that takes `axes` and has none in `config`. Usually what `infer_axes` returned.

    Returns:
        An Optax transformation.

    Raises:
        ValueError: For any mistake, with the key's path and the remedy. Selectors are checked later, by `tx.init`.
    """
    if isinstance(config, str | os.PathLike):
        raise ValueError(f"build takes a config, got the path {config!r}. Call config.build(config.load(path)).")
    return build_node(Node(plain_copy(config)), axes)


def build_node(root: Node, axes: AxesRules | None = None) -> optax.GradientTransformationExtraArgs:
    """Does the work of `build`, on a config that is already plain data."""
    budget = Budget()
    wrappers = [*wrapper_keys(), LOSS_SCALE]  # outermost, so that all the others see the true gradients
    settings = root.fields((*INHERITED, *PARTITION_KEYS, *wrappers), "a config")
    settings = _hoist_partition(_hoist_loss_scale(settings))
    if axes is not None:
        check_axes(axes)
        settings["axes"] = Node(GivenAxes(axes), ("axes",))
    grouped = read_partition(root, settings, budget)
    reader, tx = reader_for(settings, budget), grouped.tx
    for key in wrappers:
        if not is_off(settings.get(key)):
            call = reader.switch(key, settings[key])
            tx = _accumulate_unfrozen(call, tx, grouped) if key == "accumulate" else wrap(tx, [call])
    _refuse_harmful_orders(grouped)
    return optax.with_extra_args_support(tx)


def _refuse_harmful_orders(grouped: Partition) -> None:
    for name, group in grouped.groups.items():
        if group.optimizer is not None:
            optimizer = optimizer_at(group, None if group.learning_rate is None else 1e-3)
            with jax.numpy_dtype_promotion("standard"):  # Optax's Adam cannot be traced under "strict"
                refuse_harmful_order(optimizer, prefix=f'In group "{name}": ')


def _hoist_loss_scale(settings: dict[str, Node]) -> dict[str, Node]:
    """`optimizer: {name: dynamic_loss_scale, tx: ...}` means what that key does at the top, around the groups too."""
    if "optimizer" not in settings or LOSS_SCALE in settings:
        return settings
    optimizer = settings["optimizer"]
    name, inner = optimizer.get("name"), optimizer.get("tx") or optimizer.get("inner")
    if name is None or inner is None or not isinstance(name.value, str):
        return settings
    if not is_name(name.value.rpartition(".")[2], LOSS_SCALE):
        return settings
    return settings | {"optimizer": inner, LOSS_SCALE: optimizer.without("name", fold_key(str(inner.path[-1])))}


def _hoist_partition(settings: dict[str, Node]) -> dict[str, Node]:
    """`optimizer: {name: partition, groups: ...}` means what `groups` at the top does, not a group of groups."""
    name = settings["optimizer"].get("name") if "optimizer" in settings else None
    if name is None or not is_name(name.value, "partition"):
        return settings
    own = settings["optimizer"].without("name").fields(PARTITION_KEYS, "partition")
    if "groups" in settings or own.keys() & settings.keys():
        return settings
    return {key: node for key, node in settings.items() if key != "optimizer"} | own


def _accumulate_unfrozen(call: FactoryCall, inner: Any, grouped: Partition) -> optax.GradientTransformationExtraArgs:
    """Makes the accumulator around `inner`, and has it ignore exactly the leaves that end up frozen."""
    frozen = [name for name, group in grouped.groups.items() if group.optimizer is None]
    plain = wrap(inner, [call])
    if not frozen:
        return plain

    def has_frozen(tree: Any) -> bool:
        members = assign(grouped.groups, grouped.labels, Leaves.of(tree))
        return any(members[name] for name in frozen)

    also = [call.arguments["ignore"]] if call.arguments.get("ignore") else []
    ignoring = call.make(inner=inner, ignore=[lambda path, leaf: has_frozen({path: leaf}), *also])

    def init(params: optax.Params) -> optax.OptState:
        # A frozen group that takes the rest may be empty, but a selector that matches nothing is an error.
        return (ignoring if has_frozen(params) else plain).init(params)

    return optax.GradientTransformationExtraArgs(init, ignoring.update)
