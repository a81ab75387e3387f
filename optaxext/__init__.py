"""Train JAX models in little more memory than their weights.

`train_step` makes a training step that fits a memory limit, and `infer_axes` reads from the model what the optimizers
need to know. Those, such as `adafactor` and `normuon`, keep little state and are Optax transformations. Around them are
schedules, parameter groups, accumulation, guards, reports, configs and checkpoints.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from optaxext import extend, presets, schedules
from optaxext._advice.mistakes import SetupWarning
from optaxext._inspect.batch_size import BatchSizer, largest_batch
from optaxext._inspect.describe import describe
from optaxext._inspect.metrics import learning_rates, metrics
from optaxext._inspect.report import Report
from optaxext._inspect.shardings import state_shardings
from optaxext._links.clip_by_history import clip_by_history
from optaxext._links.clip_by_rms import clip_by_rms
from optaxext._links.depth import scale_by_depth
from optaxext._links.factored_moments import scale_by_factored_moments
from optaxext._links.kahan import kahan_summation
from optaxext._links.parameter_rms import scale_by_parameter_rms
from optaxext._links.stochastic_rounding import stochastic_rounding
from optaxext._links.warmup import scale_by_warmup
from optaxext._migrations import structures as _structures
from optaxext._optimizers.adafactor import adafactor
from optaxext._optimizers.came import came
from optaxext._optimizers.half_life import half_life
from optaxext._optimizers.normuon import normuon
from optaxext._optimizers.sinkgd import sinkgd
from optaxext._roles.infer import infer_axes
from optaxext._step.refusal import MemoryLimitError
from optaxext._step.report import StepReport, describe_step
from optaxext._step.train_step import train_step
from optaxext._step.transforms import fuse_attention, remat_layers, tile
from optaxext._tree.axes import Axes, matrices
from optaxext._wrappers.accumulate.micro_batch import MicroBatch, Rule
from optaxext._wrappers.accumulate.rules import AngleThreshold, GradientDirection, NoiseScale
from optaxext._wrappers.accumulate.seesaw import Seesaw
from optaxext._wrappers.accumulate.transformation import accumulate
from optaxext._wrappers.average import average_weights, averaged_params
from optaxext._wrappers.clip_globally import clip_globally
from optaxext._wrappers.fuse.transformation import fuse
from optaxext._wrappers.loss_scale import dynamic_loss_scale
from optaxext._wrappers.monitor import monitor
from optaxext._wrappers.offload import offload
from optaxext._wrappers.partition.controls import end_epoch, set_rate_scale
from optaxext._wrappers.partition.groups import Group
from optaxext._wrappers.partition.plateau import Plateau
from optaxext._wrappers.partition.transformation import partition
from optaxext._wrappers.restart import restart_schedules
from optaxext._wrappers.skip_spikes import skip_spikes

if TYPE_CHECKING:
    from optaxext import checkpoint, config, interop, nnx, plot  # noqa: F401

__version__ = "0.3.0"

__all__ = [
    "AngleThreshold",
    "Axes",
    "BatchSizer",
    "GradientDirection",
    "Group",
    "MemoryLimitError",
    "MicroBatch",
    "NoiseScale",
    "Plateau",
    "Report",
    "Rule",
    "Seesaw",
    "SetupWarning",
    "StepReport",
    "accumulate",
    "adafactor",
    "average_weights",
    "averaged_params",
    "came",
    "clip_by_history",
    "clip_by_rms",
    "clip_globally",
    "describe",
    "describe_step",
    "dynamic_loss_scale",
    "end_epoch",
    "extend",
    "fuse",
    "fuse_attention",
    "half_life",
    "infer_axes",
    "kahan_summation",
    "largest_batch",
    "learning_rates",
    "matrices",
    "metrics",
    "monitor",
    "normuon",
    "offload",
    "partition",
    "presets",
    "remat_layers",
    "restart_schedules",
    "scale_by_depth",
    "scale_by_factored_moments",
    "scale_by_parameter_rms",
    "scale_by_warmup",
    "schedules",
    "set_rate_scale",
    "sinkgd",
    "skip_spikes",
    "state_shardings",
    "stochastic_rounding",
    "tile",
    "train_step",
]

_structures.keep_pickles_loadable()

# These bring in TensorStore, YAML, Flax or Matplotlib, so they load on first use.
_LAZY_MODULES = ("checkpoint", "config", "interop", "nnx", "plot")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES})
