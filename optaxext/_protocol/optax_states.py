"""The descriptions of Optax's states, which cannot stand beside their definitions."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax

from optaxext._protocol.descriptions import describe_by_name, describes
from optaxext._tree.axes import Axes, layout_of
from optaxext._tree.dtypes import widen
from optaxext._tree.paths import Leaves
from optaxext._tree.states import find


def _factoring(state: optax.FactoredState, params: Mapping[str, Any]) -> dict[str, Any]:
    """Optax's Adafactor keeps a dummy full moment for each leaf that it factors."""
    full = {path: moment for path, moment in Leaves.of(state.v).arrays.items() if path in params}
    rules = {path: Axes(min_size=0, factored=moment.shape != params[path].shape) for path, moment in full.items()}
    return {"layout": {path: layout_of(rule, path, params[path]) for path, rule in rules.items()}}


def _muon_gaps(state: optax.PartitionState, params: Mapping[str, Any]) -> dict[str, Any]:
    """Optax's Muon is a partition, which gives Adam every leaf that is no plain matrix."""
    if state.inner_states.keys() != {"muon", "adam"}:
        return {}
    under_adam = _paths_with_momentum(state.inner_states["adam"], optax.ScaleByAdamState)
    under_muon = _paths_with_momentum(state.inner_states["muon"], optax.contrib.MuonState)
    return {
        "missed_by_muon": {path: True for path in under_adam if path in params and params[path].ndim > 2},
        "orthogonalised": {path: True for path in under_muon if path in params},
    }


def _paths_with_momentum(tree: Any, kind: Any) -> list[str]:
    paths: list[str] = []
    for state in find(tree, kind):
        paths += Leaves.of(state.mu).arrays
    return paths


def _schedule_free_weights(state: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters are y = b1 x + (1 - b1) z, and x is what is evaluated."""
    weights = {}
    for path, z in Leaves.of(state.z).arrays.items():
        if path in params:
            y = widen(params[path])
            weights[path] = y + (y - widen(z)) * jnp.asarray((1 - state.b1) / state.b1, y.dtype)
    return weights


_STATES: dict[type, dict[str, Any]] = {
    optax.ApplyIfFiniteState: {"inner": ("inner_state",), "did_step": lambda old, new: new.last_finite},
    optax.FactoredState: {"mirrors": ("v_row", "v_col", "v"), "notes": _factoring},
    optax.MultiStepsState: {
        "mirrors": ("acc_grads",),
        "inner": ("inner_opt_state",),
        "did_step": lambda old, new: new.gradient_step != old.gradient_step,
    },
    optax.PartitionState: {"groups": "inner_states", "notes": _muon_gaps},
    optax.contrib.ScheduleFreeState: {
        "inner": ("base_optimizer_state",),
        "mirrors": ("z",),
        "averages": _schedule_free_weights,
    },
}

for _kind, _facts in _STATES.items():
    describes(foreign=True, **_facts)(_kind)

# Optax's containers of parameters.
NOT_STATES = {"LookaheadParams", "SplitRealAndImaginaryArrays", "MaskedNode"}

_ZEROS: dict[str, Any] = {"first": {"*": 0}}
_ADAM = _ZEROS | {"mirrors": ("mu", "nu"), "corrections": ("count",)}
_CLOCK = _ZEROS | {"clocks": ("count",), "restart": ("count",)}
_INJECTED = {"whole": ("hyperparams", "hyperparams_states"), "settings": ("hyperparams",), "optional": True}
_STORED: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["ScaleByAdamState", "ScaleByBeliefState", "ScaleByNovogradState"], _ADAM),
    **dict.fromkeys(["ZeroNansState", "ApplyEvery"], _ZEROS | {"optional": True}),
    **dict.fromkeys(["ScaleByLionState", "MuonState"], _ZEROS | {"mirrors": ("mu",)}),
    **dict.fromkeys(["FactoredState", "TraceState"], _ZEROS),
    **dict.fromkeys(["ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState"], _CLOCK),
    "ApplyIfFiniteState": {"first": {"last_finite": True, "*": 0}},
    "InjectHyperparamsState": _INJECTED | {"clocks": ("count",), "restart": ("count",)},
    "InjectStatefulHyperparamsState": _INJECTED | {"clocks": ("count", "hyperparams_states/*/count")},
    "MultiStepsState": _ZEROS | {"whole": ("skip_state",), "optional": True, "filled": ("mini_step",)},
    "ScaleByAdanState": {"mirrors": ("m", "v", "n", "g"), "corrections": ("t",)},
    "ScaleByAdemamixState": _ADAM | {"mirrors": ("m1", "m2", "nu")},
    # Its running maximum would keep an overcorrected moment for ever, and is itself what the old parameters need.
    "ScaleByAmsgradState": _ADAM | {"mirrors": ("mu", "nu", "nu_max"), "corrections": ("count", "mu", "nu")},
    "ScaleByRmsWithCountState": _ADAM | {"mirrors": ("nu",)},
    "ScaleByRStdDevWithCountState": _ADAM | {"first": {}},
}

for _name, _facts in _STORED.items():
    describe_by_name(_name, **_facts)
