"""Stages for a chain, one leaf rule a file."""
