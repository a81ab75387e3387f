import warnings

import pytest

import optaxext as ox


@pytest.fixture(autouse=True)
def promotion():
    """Optax's Adam and `apply_updates`, which the plain step calls too, need JAX's default promotion."""


@pytest.fixture(autouse=True)
def no_setup_warnings():
    """Many of these tests use unwise optimizers on purpose."""
    warnings.simplefilter("ignore", ox.SetupWarning)
