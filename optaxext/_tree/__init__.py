"""Paths, selectors, Flax boxes, axes, dtypes and argument checks."""
