"""Orbax, without the messages that a user can do nothing about."""

import logging
import warnings

with warnings.catch_warnings():
    # It names classes that the newest JAX deprecates.
    warnings.simplefilter("ignore", DeprecationWarning)
    import orbax.checkpoint as ocp

__all__ = ["ocp"]

# Orbax logs this whenever arrays are given folders of their own, although nothing is wrong.
logging.getLogger("absl").addFilter(lambda record: "Skipping merge of OCDBT checkpoints" not in str(record.msg))
