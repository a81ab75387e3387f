"""The descriptions of Optax's states, which cannot stand beside their definitions."""

from collections.abc import Mapping
from typing import Any

import optax

from optaxext._protocol.descriptions import describes
from optaxext._tree.axes import Axes, layout_of
from optaxext._tree.paths import Leaves


def _factoring(state: optax.FactoredState, params: Mapping[str, Any]) -> dict[str, Any]:
    """Optax's Adafactor keeps a dummy full moment for each leaf that it factors."""
    full = {path: moment for path, moment in Leaves.of(state.v).arrays.items() if path in params}
    rules = {path: Axes(min_size=0, factored=moment.shape != params[path].shape) for path, moment in full.items()}
    return {"layout": {path: layout_of(rule, path, params[path]) for path, rule in rules.items()}}


_STATES: dict[type, dict[str, Any]] = {
    optax.ApplyIfFiniteState: {"inner": ("inner_state",), "gate": lambda old, new: new.last_finite},
    optax.FactoredState: {"mirrors": ("v_row", "v_col", "v"), "notes": _factoring},
    optax.MultiStepsState: {
        "mirrors": ("acc_grads",),
        "inner": ("inner_opt_state",),
        "gate": lambda old, new: new.gradient_step != old.gradient_step,
    },
    optax.PartitionState: {"groups": "inner_states"},
}

for _kind, _facts in _STATES.items():
    describes(foreign=True, **_facts)(_kind)
