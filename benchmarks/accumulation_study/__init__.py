"""Whether an adaptive window saves optimizer steps. `python -m benchmarks.accumulation_study` runs the study."""
