"""Chooses the fastest plan that fits a memory limit, from prices. Nothing here traces or compiles a step."""
