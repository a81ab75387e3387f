"""Fast Adafactor, warmups, parameter groups, adaptive accumulation, fusion and checkpoints for Optax."""

from optaxext import schedules
from optaxext._base.axes import Axes
from optaxext._transforms.adafactor import adafactor
from optaxext._transforms.clip_by_rms import clip_by_rms
from optaxext._transforms.factored_moments import scale_by_factored_moments
from optaxext._transforms.parameter_rms import scale_by_parameter_rms
from optaxext._transforms.warmup import scale_by_warmup
