"""The modules in which the first release of version 0.1.0 defined its states. A pickle names a class by its module."""

import importlib
import sys

_MOVED = {
    "accumulate": "_wrappers.accumulate.transformation",
    "accumulation_rules": "_wrappers.accumulate.rules",
    "adafactor": "_optimizers.adafactor",
    "factored_moments": "_links.factored_moments",
    "fused_state": "_wrappers.fuse.state",
    "kahan": "_links.kahan",
    "partition": "_wrappers.partition.transformation",
    "plateau": "_wrappers.partition.plateau",
    "skip_spikes": "_wrappers.skip_spikes",
    "stochastic_rounding": "_links.stochastic_rounding",
    "warmup": "_links.warmup",
    "window": "_wrappers.accumulate.window",
}
sys.modules.update({f"{__name__}.{old}": importlib.import_module(f"optaxext.{new}") for old, new in _MOVED.items()})
