"""Every public transformation, as the contract suite builds it. A new one needs a line here.

RMSProp stands for Optax's optimizers, since Adam fails under strict promotion.
"""

import functools

import optax

import optaxext as ox

SMALL = ox.Axes(min_size=4)


def adafactor(rate=1e-2, **options):
    return ox.adafactor(rate, axes=SMALL, **options)


def groups(**options):
    rate = ox.schedules.warmup_polynomial(1e-2, 2, 10)
    members = {
        "frozen": ox.Group(None, "first/bias"),
        "biases": ox.Group(optax.rmsprop, "**/bias", learning_rate=1e-3, plateau=ox.Plateau()),
        "rest": ox.Group(functools.partial(adafactor, momentum=0.9), learning_rate=rate),
    }
    return ox.partition(members, **options)


def seesaw():
    rate = ox.schedules.warmup_polynomial(1e-2, 2, 20)
    group = ox.Group(adafactor, learning_rate=rate, clock="token", window_power=0.5)
    options = {"precondition": True, "never_shrink": True, "measure": True}
    return ox.accumulate(ox.partition({"all": group}), ox.Seesaw(rate, max_batches=2), **options)


def whole_stack():
    inner = optax.chain(ox.fuse(groups()), ox.scale_by_warmup(3), ox.kahan_summation())
    return ox.accumulate(ox.skip_spikes(inner, window=4), ox.AngleThreshold(60.0), ignore="first/bias")


TRANSFORMATIONS = {
    "adafactor": lambda: adafactor(momentum=0.9, weight_decay=0.1, weight_decay_mask="**/kernel"),
    "adafactor-pallas": lambda: adafactor(backend="pallas"),
    "adafactor-int8": lambda: adafactor(b2=0.99, momentum=0.9, dtype_momentum="int8"),
    "came": lambda: ox.came(1e-3, weight_decay=0.1, axes=SMALL),
    "normuon": lambda: ox.normuon(1e-2, matrices="**", weight_decay=0.1),
    "sinkgd": lambda: ox.sinkgd(1e-2, matrices="**"),
    "scale_by_factored_moments": lambda: ox.scale_by_factored_moments(axes=SMALL),
    "clip_by_rms": lambda: ox.clip_by_rms(0.5),
    "scale_by_parameter_rms": ox.scale_by_parameter_rms,
    "scale_by_warmup": lambda: ox.scale_by_warmup(3),
    "presets.optax": lambda: ox.presets.optax(1e-2, min_dim_size_to_factor=4),
    "presets.transformers": lambda: ox.presets.transformers(beta1=0.9),
    "presets.torch": lambda: ox.presets.torch(weight_decay=0.1),
    "presets.big_vision": lambda: ox.presets.big_vision(1e-2),
    "presets.bit_transformer": lambda: ox.presets.bit_transformer(lr=1e-2),
    "kahan_summation": ox.kahan_summation,
    "kahan_summation-int8": lambda: ox.kahan_summation("int8"),
    "clip_by_history": lambda: ox.clip_by_history(warmup_steps=1),
    "scale_by_depth": lambda: ox.scale_by_depth(0.5, ["first/**", ("second/bias", 0)], frozen=1),
    "average_weights": lambda: ox.average_weights(optax.rmsprop(1e-2), 0.9),
    "average_weights-biased": lambda: ox.average_weights(optax.sgd(1e-2), 0.9, debias=False),
    "monitor": lambda: ox.monitor(ox.skip_spikes(groups(clip_norm=1.0), window=4)),
    "offload": lambda: ox.offload(adafactor(momentum=0.9)),
    "stochastic_rounding": ox.stochastic_rounding,
    "skip_spikes": lambda: ox.skip_spikes(optax.rmsprop(1e-2), window=4),
    "dynamic_loss_scale": lambda: ox.dynamic_loss_scale(adafactor(momentum=0.9), 2.0, 2),
    "clip_globally": lambda: ox.clip_globally(adafactor(momentum=0.9), 0.5),
    "partition": lambda: groups(clip_norm=1.0),
    "accumulate-1": lambda: ox.accumulate(optax.rmsprop(1e-2), 1),
    "accumulate-2": lambda: ox.accumulate(adafactor(weight_decay=0.1), 2, ignore="second/bias"),
    "accumulate-GradientDirection": lambda: ox.accumulate(optax.sgd(0.1), ox.GradientDirection(poll=1, max_batches=3)),
    "accumulate-NoiseScale": lambda: ox.accumulate(optax.sgd(0.1), ox.NoiseScale()),
    "fuse": lambda: ox.fuse(adafactor(momentum=0.9)),
    "accumulate-Seesaw": seesaw,
    "accumulate-stack": whole_stack,
}
