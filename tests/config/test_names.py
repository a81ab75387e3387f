"""A new public name, or a registered one, needs no edit in `config`."""

import dataclasses
import re
from collections.abc import Sequence

import jax.numpy as jnp
import optax
import pytest
from jax.typing import DTypeLike

import optaxext as ox
from optaxext._tree.selectors import Selector
from optaxext.config import _registry
from tests.helpers import train


@pytest.fixture(autouse=True)
def publish(monkeypatch):
    """Adds a factory to the public interface, as a later release might."""

    def publish(thing, module=ox):
        monkeypatch.setattr(module, thing.__name__, thing, raising=False)
        monkeypatch.setattr(module, "__all__", [*module.__all__, thing.__name__])
        _registry._built_in.cache_clear()

    monkeypatch.setattr(_registry, "_registered", {})
    yield publish
    _registry._built_in.cache_clear()


def moved(config, steps=1):
    return float(train(ox.config.build(config), jnp.zeros(()), [jnp.ones(())] * steps)[0])


def times(inner: optax.GradientTransformation, factor: float = 2.0) -> optax.GradientTransformationExtraArgs:
    return optax.chain(inner, optax.scale(factor))


def test_a_new_optimizer_has_its_arguments_read_by_annotation(publish):
    seen = {}

    def toy(
        learning_rate: optax.ScalarOrSchedule,
        matrices: "Selector | None" = None,
        layers: Sequence["Selector | tuple[Selector, int]"] = (),
        layout: ox.Axes | None = None,
        dtype: DTypeLike | None = None,
        decay: optax.ScalarOrSchedule = 0.0,
    ) -> optax.GradientTransformationExtraArgs:
        seen.update(matrices=matrices, layers=layers, layout=layout, dtype=dtype, decay=float(decay(0)))
        return optax.sgd(learning_rate)

    publish(toy)
    written = {"matrices": {"regex": "w$"}, "layers": ["embed", ["blocks/**", 0]], "layout": {"stack": 0}}
    written |= {"name": "toy", "dtype": "Int8", "decay": {"name": "constant", "value": 3}}
    assert moved({"optimizer": written, "learning_rate": 0.5}) == -0.5
    expected = {"matrices": re.compile("w$"), "layers": ("embed", ("blocks/**", 0)), "layout": ox.Axes(stack=0)}
    assert seen == expected | {"dtype": "int8", "decay": 3}


def test_a_new_rule_and_a_new_schedule_are_found(publish):
    @dataclasses.dataclass(frozen=True)
    class UpTo:
        schedule: optax.Schedule

        def init(self):
            return ()

        def observe(self, state, batch):
            return batch.k >= self.schedule(batch.steps), state

    def flat(peak: int) -> optax.Schedule:
        return lambda step: peak

    publish(UpTo)
    publish(flat, ox.schedules)
    rule = {"name": "up_to", "schedule": {"name": "schedules.flat", "peak": 3}}
    assert moved({"optimizer": "sgd", "learning_rate": 1, "accumulate": rule}, steps=7) == -2


@pytest.mark.parametrize("is_public", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": {"name": "times", "inner": "sgd", "factor": 3}},
        {"optimizer": "sgd", "times": {"factor": 3}},
        {"optimizer": "sgd", "groups": {"all": {"times": {"factor": 3}}}},
    ],
)
def test_a_new_wrapper_is_a_name_and_a_key(publish, is_public, settings):
    publish(times) if is_public else ox.config.register("times", times)
    assert moved(settings | {"learning_rate": 1}) == -3


def test_a_registered_name_wins_over_a_later_one_of_ours(publish):
    publish(times)
    ox.config.register("times", lambda learning_rate: optax.sgd(7 * learning_rate))
    assert moved({"optimizer": "times", "learning_rate": 1}) == -7
    assert moved({"optimizer": {"name": "ox.times", "inner": "sgd"}, "learning_rate": 1}) == -2


@pytest.mark.parametrize("name", ["adafactor", "presets.torch", "NoiseScale", "ox.schedules.one_cycle", "optax.sgd"])
def test_released_names_stay_reserved(name):
    with pytest.raises(ValueError, match="built in"):
        ox.config.register(name, optax.sgd)
