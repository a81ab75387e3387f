import warnings

import pytest

import optaxext as ox
from optaxext._program.graph import verify
from optaxext._step import passes


@pytest.fixture(autouse=True)
def promotion():
    """Optax's Adam and `apply_updates`, which the plain step calls too, need JAX's default promotion."""


@pytest.fixture(autouse=True)
def no_setup_warnings():
    """Many of these tests use unwise optimizers on purpose. A rewrite that fails is still an error."""
    warnings.simplefilter("ignore", ox.SetupWarning)
    warnings.filterwarnings("error", "train_step could not rewrite|This program could not be tiled")


@pytest.fixture(autouse=True)
def verified_passes(monkeypatch):
    monkeypatch.setattr(passes, "after_each_pass", verify)
