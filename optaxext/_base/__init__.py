"""Paths, selectors, Flax boxes, argument checks and dtypes."""
