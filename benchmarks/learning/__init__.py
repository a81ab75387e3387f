"""How well optimizers learn, on real text. `python -m benchmarks.learning` runs the study."""
