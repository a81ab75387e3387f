"""Likely mistakes in an optimizer, found by tracing it. `describe`, `train_step` and `config.build` report them."""
