"""Optimizer state from other libraries, so that a run begun there goes on here."""

from optaxext.interop._optax import from_optax
from optaxext.interop._torch import from_torch

__all__ = ["from_optax", "from_torch"]
