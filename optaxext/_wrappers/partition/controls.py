"""Changes that a training loop makes to its groups between steps."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import optax

from optaxext._protocol.descriptions import map_own, scalars_of
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.checks import check_range
from optaxext._tree.dtypes import Scalar
from optaxext._tree.memory import placed_like
from optaxext._tree.states import find, replace, require_state
from optaxext._wrappers.partition.groups import require_group
from optaxext._wrappers.partition.plateau import observe_loss
from optaxext._wrappers.partition.state import GroupState, PartitionState

State = TypeVar("State")


def end_epoch(state: State, loss: Scalar | None = None) -> State:
    """The state with every epoch clock one further on. With `loss`, each `Plateau` observes it once.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    tx = ox.partition({"all": ox.Group(optax.sgd, learning_rate=0.1, plateau=ox.Plateau(patience=1))})
    state = ox.end_epoch(tx.init({"bias": jnp.zeros(3)}), loss=2.5)
    ```

    Args:
        state: A state that holds a `partition`.
        loss: This epoch's validation loss, or any number for which lower is better.

    Returns:
        A state of the same structure.
    """
    _require_partition("end_epoch", state)
    if loss is not None and (isinstance(loss, str | Mapping) or jnp.ndim(loss)):
        raise ValueError(f"loss must be one number, got {loss!r}. Pass the mean over the validation set.")

    def advance(name: str, group: GroupState | None) -> GroupState | None:
        if group is None:
            return None
        plateau = group.plateau if loss is None or group.plateau is None else observe_loss(group.plateau, loss)
        return group._replace(epoch=optax.safe_increment(group.epoch), plateau=plateau)

    return _map_groups(state, advance)


def set_rate_scale(state: State, scales: Mapping[str, Scalar]) -> State:
    """The state with these groups' rate multipliers replaced. A `Plateau` keeps a separate one.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    tx = ox.partition({"all": ox.Group(optax.sgd, learning_rate=0.5)})
    state = ox.set_rate_scale(tx.init({"bias": jnp.zeros(3)}), {"all": 0.5})
    assert ox.learning_rates(state)["all"] == 0.25
    ```

    Args:
        state: A state that holds a `partition`.
        scales: The new multiplier of each group that is to change, by name.

    Returns:
        A state of the same structure.
    """
    _require_partition("set_rate_scale", state)
    if not isinstance(scales, Mapping):
        raise ValueError(f'scales must map group names to numbers, got {scales!r}. Pass, say, {{"embed": 0.5}}.')
    groups: dict[str, GroupState | None] = {}
    _map_groups(state, groups.setdefault)
    for name, value in scales.items():
        require_group("set_rate_scale", name, groups)
        check_range(f'The scale of "{name}"', value, 0)
        if groups[name] is None:
            raise ValueError(f'Group "{name}" is frozen, so it has no rate to scale. Give it an optimizer.')

    def rescale(name: str, group: GroupState) -> GroupState:
        if name not in scales:
            return group
        # Adding to the old value keeps its place on the devices, and so the compiled step.
        return group._replace(rate_scale=0 * group.rate_scale + jnp.asarray(scales[name], group.rate_scale.dtype))

    return _map_groups(state, rescale)


def _require_partition(owner: str, state: Any) -> None:
    require_state(owner, state)
    if not find(state, PartitionState):
        raise ValueError(
            f"{owner} acts on groups, and this state has none. "
            'Build the optimizer as partition({"default": Group(factory, learning_rate=...)}).'
        )


def _stored_like(old: Any, new: Any) -> Any:
    return rebox(old, placed_like(unbox(old), unbox(new)))


def _map_groups(state: Any, change: Callable[[str, Any], GroupState | None], prefix: str = "") -> Any:
    def changed(name: str, group: GroupState | None) -> GroupState | None:
        if group is None:
            return change(name, None)
        inner = _map_groups(group.inner, change, f"{name}/")
        return map_own(_stored_like, group, change(name, scalars_of(group)._replace(inner=inner)))

    def visit(node: PartitionState) -> PartitionState:
        return PartitionState({name: changed(prefix + name, group) for name, group in node.groups.items()})

    return replace(state, PartitionState, visit)
