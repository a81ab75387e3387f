"""The leaf rule and its driver, how a wrapper calls what it wraps, and what a state says of itself."""

from optaxext._protocol import optax_states  # noqa: F401
