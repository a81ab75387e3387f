"""Adafactor's formulas in float64 NumPy, and the problem on which presets are compared with their sources."""

import numpy as np

SHAPES = {"vector": (7,), "matrix": (5, 6), "kernel": (3, 2, 4, 5)}
GRADIENT_KINDS = ("usual", "large", "tiny", "spiky")
STEPS = 40


def problem(kind, shapes=SHAPES):
    """float32 parameters, and their gradients with the steps along axis 0."""
    # RandomState's streams are frozen, so recorded results stay valid.
    rng = np.random.RandomState(0)
    params = {name: 0.3 * rng.standard_normal(shape) for name, shape in shapes.items()}
    size = {"usual": 1.0, "large": 1e6, "tiny": 1e-7, "spiky": 1e-2}[kind]
    grads = {name: size * (0.3 + rng.standard_normal((STEPS, *shape))) for name, shape in shapes.items()}
    if kind == "spiky":
        for grad in grads.values():
            grad[11] *= 1e3
            grad[rng.random_sample(grad.shape) < 0.01] *= 1e3
    return tuple({name: leaf.astype(np.float32) for name, leaf in tree.items()} for tree in (params, grads))


def adafactor(param, grads, rate, *, rows=(), cols=(), stack=(), **options):
    """One leaf after a step for each of `grads`. `rate` is a number or a function of t; no `rows` means unfactored."""
    wide = np.complex128 if np.iscomplexobj(param) else np.float64
    param, grads = np.asarray(param).astype(wide), np.asarray(grads).astype(wide)
    if not stack:
        return _layer(param, grads, rate if callable(rate) else lambda t: rate, rows, cols, **options)
    final = np.empty_like(param)
    for index in np.ndindex(*(param.shape[axis] for axis in stack)):
        where = dict(zip(stack, index, strict=True))
        layer = tuple(slice(where[a], where[a] + 1) if a in where else slice(None) for a in range(param.ndim))
        final[layer] = adafactor(param[layer], grads[(slice(None), *layer)], rate, rows=rows, cols=cols, **options)
    return final


def _layer(
    p,
    grads,
    rate,
    rows,
    cols,
    *,
    decay_rate=0.8,
    decay_offset=0,
    max_decay=1.0,
    eps=1e-30,
    clipping_threshold=1.0,
    multiply_by_parameter_scale=True,
    min_parameter_scale=1e-3,
    momentum=None,
    momentum_before_rate=False,
    weight_decay=0.0,
    decay_follows_scale=False,
):
    r = c = v = average = 0.0
    for t, g in enumerate(grads, start=1):
        b = min(max_decay, 1 - max(t - decay_offset, 1) ** -decay_rate)
        squares = np.abs(g) ** 2 + eps
        if rows:
            r = b * r + (1 - b) * squares.mean(cols, keepdims=True)
            c = b * c + (1 - b) * squares.mean(rows, keepdims=True)
            v = r * c / r.mean(rows, keepdims=True)
        else:
            v = b * v + (1 - b) * squares
        u = g / np.sqrt(v)
        if clipping_threshold is not None:
            u = u / max(1, rms(u) / clipping_threshold)
        size = rate(t) * (max(min_parameter_scale, rms(p)) if multiply_by_parameter_scale else 1)
        step = size * u
        if momentum is not None:
            average = momentum * average + (1 - momentum) * (u if momentum_before_rate else step)
            step = size * average if momentum_before_rate else average
        p = p - step - (size if decay_follows_scale else rate(t)) * weight_decay * p
    return p


def rms(x):
    return np.sqrt(np.mean(np.abs(x) ** 2))


def assert_follows(actual, expected, start, tolerance=2e-4):
    """Each leaf of the dict `actual` ends within `tolerance` of the distance that `expected` moved."""
    for name, first in start.items():
        ours, theirs = (np.asarray(tree[name]).astype(np.complex128) for tree in (actual, expected))
        error, moved = np.linalg.norm(ours - theirs), np.linalg.norm(theirs - np.asarray(first))
        assert error < tolerance * moved, f"{name} is off by {error:.3g} after moving {moved:.3g}"
