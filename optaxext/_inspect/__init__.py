"""Reads optimizer state and traces init. Nothing here steps."""
