"""The state of a whole optimizer, described from its fields alone."""

from typing import Any, TypeVar

from optaxext._protocol.descriptions import describes, description_named, description_of
from optaxext._protocol.optax_tools import on_set_rate

State = TypeVar("State", bound=tuple[Any, ...])

_RATE, _COUNT = "learning_rate", "count"
_taken_by_users: set[str] = set()


def optimizer_state(kind: type[State]) -> type[State]:
    """A class decorator that describes an optimizer's state to metrics, reports, shardings and checkpoints.

    ```python
    from typing import NamedTuple
    import jax
    from optaxext import extend

    @extend.optimizer_state
    class HeavyBallState(NamedTuple):
        count: jax.Array
        learning_rate: jax.Array
        velocity: dict[str, jax.Array]

        def metrics(self):
            return {"heavy_ball/steps": self.count}
    ```

    Args:
        kind: A NamedTuple with the fields `count` and `learning_rate`, which `optimizer` fills. Every other field holds
            the slot of its name, by parameter path. A method `metrics` may return scalars for `optaxext.metrics`. The
            names of the class and of its fields are keys in checkpoints.

    Returns:
        The same class.
    """
    fields = getattr(kind, "_fields", None)
    if not isinstance(kind, type) or fields is None:
        raise ValueError(
            f"optimizer_state takes a NamedTuple class, got {kind!r}. Write it above the class, with no ()."
        )
    nested = {name: own for name, own in kind.__annotations__.items() if not description_of(own).foreign}
    present = {*fields, *(field for own in nested.values() for field in own._fields)}
    if missing := [field for field in (_COUNT, _RATE) if field not in present]:
        raise ValueError(f"{kind.__name__} lacks the field {missing[0]}. Add `{missing[0]}: jax.Array` to it.")
    if not is_built_in(kind):
        if description_named(kind.__name__).name and kind.__name__ not in _taken_by_users:
            raise ValueError(f"Checkpoints know another state as {kind.__name__}. Give this class a name of its own.")
        _taken_by_users.add(kind.__name__)
    mirrors = tuple(field for field in fields if field not in (_COUNT, _RATE, *nested))
    metrics = getattr(kind, "metrics", None)
    described = describes(
        mirrors=mirrors,
        rate=_RATE,
        may_round=True,
        first={"*": 0},
        metrics=metrics if callable(metrics) else lambda state: {},
    )
    return on_set_rate(lambda state, rate: state)(described(kind))


def check_state(kind: Any) -> None:
    if not isinstance(kind, type) or description_of(kind).rate != _RATE:
        raise ValueError(f"state must be a class with @extend.optimizer_state, got {kind!r}. Add that decorator.")


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("optaxext.")
