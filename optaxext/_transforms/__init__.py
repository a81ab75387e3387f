"""One Optax transformation a file: its state, init and update."""
