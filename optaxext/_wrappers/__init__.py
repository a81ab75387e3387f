"""Transformations that take an inner optimizer."""
