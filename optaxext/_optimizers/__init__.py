"""Whole optimizers, one leaf rule a file."""
