"""Mistakes in an optimizer, found by tracing it. `describe` lists them; `train_step` and `config.build` refuse them."""
