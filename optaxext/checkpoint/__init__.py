"""Checkpoints of parameters and optimizer state that survive crashes, and changes to the optimizer or the model."""

from optaxext.checkpoint._checkpointer import Checkpointer
from optaxext.checkpoint._raw_states import upgrade

__all__ = ["Checkpointer", "upgrade"]
