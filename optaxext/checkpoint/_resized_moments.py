"""Factored second moments under `resize=True`. Sizes decide which axes are factored, so a resize may change that."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from optaxext._tree.factors import Factoring, Shape, default_factoring, factorings, optax_factoring
from optaxext.checkpoint._keys import Key
from optaxext.checkpoint._refactoring import factors_of, whole_moment

Shapes = Mapping[Key, Shape]

_OPTAX = "FactoredState"
# The fields of the two factors, and that of a moment that is not factored. CAME has doubt only beside factors.
_FIELDS = {
    "FactoredMomentsState": ("rows", "cols", "full"),
    _OPTAX: ("v_row", "v_col", "v"),
    "CameState": ("doubt_rows", "doubt_cols"),
}
_UNUSED = (1,)  # the shape of what Optax does not need
_NEARLY_ZERO = 1e-35  # above the floor at which CAME's moments start


class _Form(NamedTuple):
    """A parameter's shape, and the axis that each of its factors lacks. There are none for a full moment."""

    shape: Shape
    reduced: tuple[int, ...]


def is_moment(key: Key) -> bool:
    return key.field in _FIELDS.get(key.state, ())


def safe_start(key: Key, saved: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """`fresh`, but with second moments that keep a new row's first steps as small as those of the old rows."""
    if not is_moment(key):
        return fresh
    # Ours take their first gradient whole if they are exactly 0. Optax's would only mix a little of it in.
    start = saved.mean(dtype=np.float64) if key.state == _OPTAX and saved.size else 0
    return np.where(fresh < _NEARLY_ZERO, np.asarray(start, fresh.dtype), fresh)


def conversions(old: Shapes, new: Shapes, problems: list[str]) -> Iterator[tuple[list[Key], list[Key], Any]]:
    """Sources, targets and a function between them, for each resized parameter that is factored otherwise now."""
    refactored = set()
    anchors = dict.fromkeys(key._replace(field="") for key in (*new, *old) if is_moment(key))
    for anchor in sorted(anchors, key=lambda key: key.state == "CameState"):
        keys = [anchor._replace(field=field) for field in _FIELDS[anchor.state]]
        sources, targets = ([key for key in keys if key in shapes] for shapes in (old, new))
        if not (sources and targets):
            if (anchor.scope, anchor.path) in refactored:
                yield sources, targets, functools.partial(_nothing, [len(new[key]) for key in targets])
            continue
        if [old[key] for key in sources] == [new[key] for key in targets]:
            continue
        pairs = _closest_forms(_forms(sources, old), _forms(targets, new), is_optax=anchor.state == _OPTAX)
        if len({before.reduced == after.reduced for before, after in pairs}) > 1:
            problems.append(f"{keys[0]} does not show which axis was resized: save and restore the parameters with it")
        elif pairs and pairs[0][0].reduced != pairs[0][1].reduced:
            refactored.add((anchor.scope, anchor.path))
            yield sources, targets, _converter(*pairs[0], is_optax=anchor.state == _OPTAX)


def _forms(keys: list[Key], shapes: Shapes) -> list[_Form]:
    """All that fit one parameter's moments, and the parameter itself if the tree holds it."""
    own = [shapes[key] for key in keys]
    if len(own) == 1 or (len(own) == 3 and own[0] == own[1] == _UNUSED):
        return [_Form(own[-1], ())]
    found = factorings(*own[:2])
    found = [each for each in found if (each.takes_longest if len(own) == 3 else each.reduced[0] > each.reduced[1])]
    suffix = f"/{keys[0].path}" if keys[0].path else ""
    parameters = {shape for key, shape in shapes.items() if not key.state and f"/{key.path}".endswith(suffix)}
    return [_Form(*each) for each in [each for each in found if each.shape in parameters] or found]


def _closest_forms(old: list[_Form], new: list[_Form], *, is_optax: bool) -> list[tuple[_Form, _Form]]:
    """The pairs that take the fewest resized axes, and of those, the ones that the optimizer would choose."""
    usual = optax_factoring if is_optax else default_factoring

    def distance(before: _Form, after: _Form) -> tuple[int, ...]:
        resized = sum(np.not_equal(before.shape, after.shape).tolist())
        unusual = any(own.reduced and usual(own.shape) != Factoring(*own) for own in (before, after))
        # `Axes` that name the rows and columns keep them at any size. Where the default fits too, it wins.
        return resized, unusual, unusual and before.reduced != after.reduced

    pairs = [(before, after) for before in old for after in new if len(before.shape) == len(after.shape)]
    least = min((distance(*pair) for pair in pairs), default=(0,))
    return [pair for pair in pairs if distance(*pair) == least] if least[0] else []


def _converter(old: _Form, new: _Form, *, is_optax: bool) -> Callable[..., list[np.ndarray]]:
    def moments(*saved: np.ndarray) -> list[np.ndarray]:
        if old.reduced == new.reduced[::-1]:
            return [saved[1], saved[0]]
        full = whole_moment(saved[:2] if old.reduced else saved[-1:], tuple((axis,) for axis in old.reduced))
        return factors_of(full[tuple(map(slice, new.shape))], tuple((axis,) for axis in new.reduced))

    def with_unused(*saved: np.ndarray) -> list[np.ndarray]:
        unused = np.zeros(_UNUSED)
        return [*moments(*saved), unused] if new.reduced else [unused, unused, *moments(*saved)]

    return with_unused if is_optax else moments


def _nothing(ranks: list[int], *_: np.ndarray) -> list[np.ndarray]:
    return [np.zeros((0,) * rank) for rank in ranks]
