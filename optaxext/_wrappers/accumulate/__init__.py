"""Gradient accumulation, and the rules that close its windows."""
