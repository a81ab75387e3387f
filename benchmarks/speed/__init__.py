"""Comparisons of optimizer steps against their peers."""
