"""`resize=True`: a leaf of another shape keeps its leading entries along each axis, and the rest is as in `like`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._math import blocks
from optaxext.checkpoint import _changes, _resized_moments
from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._keys import Key
from optaxext.checkpoint._values import Entry, is_abstract, is_key


class Resize(NamedTuple):
    """`convert` makes one array for each of `targets`, of any size, from the saved arrays of `sources`."""

    sources: Sequence[Key]
    targets: Sequence[Key]
    convert: Callable[..., Sequence[Any]] = lambda *arrays: arrays


def find_resizes(saved: Mapping[Key, Entry], leaves: Mapping[Key, Any], problems: list[str]) -> list[Resize]:
    """All that it takes to bring the saved arrays to the shapes of `leaves`. Nothing is read."""
    old = {key: entry.shape for key, entry in saved.items()}
    new = {key: tuple(getattr(leaf, "shape", ())) for key, leaf in leaves.items()}
    changed = [key for key in new if key in old and old[key] != new[key] and len(old[key]) == len(new[key])]
    joint = [Resize(*own) for own in _resized_moments.conversions(old, new, problems)]
    joint += reblockings(changed, old, new)
    taken = {key for resize in joint for key in resize.targets}
    alone = [key for key in changed if key not in taken]
    problems += [
        f"{key} has grown, and is abstract in like: pass an array there, which gives its new entries"
        for key in alone
        if has_grown(old[key], new[key]) and is_abstract(leaves[key]) and _first_value(key) is None
    ]
    return joint + [Resize([key], [key]) for key in alone]


def has_grown(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return any(after > before for before, after in zip(old, new, strict=False))


def resized(resize: Resize, stored: Mapping[Key, Any], leaves: Mapping[Key, Any]) -> dict[Key, Any]:
    """The values of the targets, on the host."""
    arrays = resize.convert(*(stored[key] for key in resize.sources))
    return {key: _filled(key, array, leaves[key]) for key, array in zip(resize.targets, arrays, strict=True)}


def _filled(key: Key, saved: Any, like: Any) -> Any:
    if is_key(like):
        rest = jax.eval_shape(jax.random.key_data, like) if is_abstract(like) else jax.random.key_data(like)
        data = _filled(key, np.asarray(jax.random.key_data(saved)), rest)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(saved))
    if is_abstract(like) or not has_grown(saved.shape, like.shape):
        rest = np.full(like.shape, _first_value(key) or 0, like.dtype)
    else:
        rest = np.array(to_numpy(like))
    return _pasted(saved, _resized_moments.safe_start(key, saved, rest))


def _pasted(saved: np.ndarray, rest: np.ndarray) -> np.ndarray:
    overlap = tuple(map(slice, map(min, saved.shape, rest.shape)))
    rest[overlap] = saved[overlap]
    return rest


def _first_value(key: Key) -> Any:
    return 0 if _resized_moments.is_moment(key) else _changes.first_value(key)


def reblockings(changed: list[Key], old: Mapping[Key, Any], new: Mapping[Key, Any]) -> Iterator[Resize]:
    """Blocks of a coded slot tile their leaf, so a new shape may have other blocks, and then needs new codes."""
    for codes in changed:
        # Adafactor's two kinds of momentum share one field of scales.
        fields = (codes.field.removesuffix("_codes") + "_scales", "momentum_scales")
        scales = next((key for field in fields if (key := codes._replace(field=field)) in old and key in new), None)
        if codes.field.endswith("_codes") and scales and 0 not in old[codes] + new[codes]:
            before, after = (tuple(np.floor_divide(own[codes], own[scales]).tolist()) for own in (old, new))
            if before != after:
                yield Resize([codes, scales], [codes, scales], functools.partial(_reblocked, new[codes], after))


def _reblocked(shape: tuple[int, ...], block: tuple[int, ...], codes: Any, scales: Any) -> list[np.ndarray]:
    # The whole leaf passes through float32, for which an accelerator may have no room.
    with jax.default_device(_host_device()), jax.set_mesh(None):
        momentum = _pasted(np.asarray(jax.jit(blocks.decode)(codes, scales)), np.zeros(shape, scales.dtype))
        to_nearest = jax.jit(lambda x: blocks.encode(x, block, codes.dtype, jnp.full((), 0.5, jnp.float32)))
        return list(map(np.asarray, to_nearest(momentum)))


def _host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return jax.local_devices()[0]
