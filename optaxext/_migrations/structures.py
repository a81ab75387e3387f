"""States that have moved to another module, or whose fields have moved to an extension.

Version 0.3.0 replaced three classes, each a longer copy of another state, by that state with an extension.
"""

import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from optaxext._wrappers.accumulate.state import AccumulateExtension, AccumulateState
from optaxext._wrappers.average import AverageExtension, AverageWeightsState
from optaxext._wrappers.partition.state import GroupExtension, GroupState

_MOVED_MODULES = {
    # Of the first 0.1.0.
    "_transforms.accumulate": "_wrappers.accumulate.state",
    "_transforms.accumulation_rules": "_wrappers.accumulate.rules",
    "_transforms.adafactor": "_optimizers.adafactor",
    "_transforms.factored_moments": "_links.factored_moments",
    "_transforms.fused_state": "_wrappers.fuse.state",
    "_transforms.kahan": "_links.kahan",
    "_transforms.partition": "_wrappers.partition.state",
    "_transforms.plateau": "_wrappers.partition.plateau",
    "_transforms.skip_spikes": "_wrappers.skip_spikes",
    "_transforms.stochastic_rounding": "_links.stochastic_rounding",
    "_transforms.warmup": "_links.warmup",
    "_transforms.window": "_wrappers.accumulate.window",
    # Of the second 0.1.0.
    "_protocol.intake": "_protocol.data_clock",
}


class _Replaced(NamedTuple):
    """A class that had the fields of `state`, followed by the `moved` ones that are now in `extension`."""

    module: str
    name: str
    state: Any
    extension: Any
    moved: tuple[str, ...]

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.state._fields, *self.moved)

    def converted(self, stored: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The fields of today's state and those of its extension."""
        own = {name: stored[name] for name in self.state._fields}
        extension = dict.fromkeys(self.extension._fields) | {name: stored[name] for name in ("inner", *self.moved)}
        if extension.get("extras") == {}:
            extension["extras"] = None
        return own, extension


_REPLACED = (
    _Replaced("accumulate.state", "ExtendedAccumulateState", AccumulateState, AccumulateExtension, ("tally", "extras")),
    _Replaced("average", "DebiasedAverageState", AverageWeightsState, AverageExtension, ("total_share",)),
    _Replaced("partition.transformation", "ClockedGroupState", GroupState, GroupExtension, ("data",)),
)


def keep_pickles_loadable() -> None:
    """A pickle names a class by its module, so this puts a stand-in wherever an earlier version had one."""
    sys.modules["optaxext._transforms"] = types.ModuleType("optaxext._transforms")
    for old, new in _MOVED_MODULES.items():
        sys.modules[f"optaxext.{old}"] = importlib.import_module(f"optaxext.{new}")
    for replaced in _REPLACED:
        setattr(sys.modules[f"optaxext._wrappers.{replaced.module}"], replaced.name, _stand_in(replaced))


def _stand_in(replaced: _Replaced) -> type:
    """A class whose constructor takes the old fields, and returns today's state."""

    def new(cls: type, *values: Any) -> Any:
        own, extension = replaced.converted(dict(zip(replaced.fields, values, strict=True)))
        return replaced.state(**own)._replace(inner=replaced.extension(**extension))

    return type(replaced.name, (), {"__new__": new})


def with_todays_fields(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same conversion for a state that Flax or Orbax has turned into a dict. Any other dict stays as it is."""
    for replaced in _REPLACED:
        if stored.keys() == set(replaced.fields):
            own, extension = replaced.converted(stored)
            return own | {"inner": extension}
    return stored
