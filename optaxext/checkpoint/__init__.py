"""Checkpoints of parameters and optimizer state that survive crashes, and changes to the optimizer or the model."""

from optaxext.checkpoint._checkpointer import Checkpointer

__all__ = ["Checkpointer"]
