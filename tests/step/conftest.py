import pytest


@pytest.fixture(autouse=True)
def promotion():
    """Optax's Adam and `apply_updates`, which the plain step calls too, need JAX's default promotion."""
