"""Which leaves get a matrix rule, and what the others get instead: Adafactor's factored moments and RMS clip."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from optaxext._links.factored_moments import Decay
from optaxext._math.statistics import Normalizer
from optaxext._tree.axes import AxesRules, layout_of, role_of
from optaxext._tree.checks import check_count, is_traced
from optaxext._tree.dtypes import as_float
from optaxext._tree.paths import Leaves, quote_paths

OTHERS_DECAY = Decay()


@dataclasses.dataclass(frozen=True, eq=False)
class HiddenLayers:
    """The default `matrices`: the leaves that `infer_axes` found to be hidden matrices."""

    owner: str
    axes: AxesRules

    def __call__(self, params: Any) -> dict[str, bool]:
        leaves = Leaves.of(params)
        if "" in leaves.arrays and role_of(self.axes, "", None) is None:  # one bare array leaves nothing to choose from
            return {"": True}
        if not leaves.stands_for_any and (unknown := matrices_without_role(self.axes, leaves.arrays)):
            raise ValueError(
                f"{self.owner} has a rule for hidden matrices only, and cannot tell whether {quote_paths(unknown)} "
                "is one, or an embedding, the output layer or a stack of vectors. Pass "
                "axes=ox.infer_axes(loss_fn, params, batch), to config.build if it comes from a config. Or select the "
                'hidden matrices, as in matrices="layers/**/kernel".'
            )
        return {path: role_of(self.axes, path, leaf) == "matrix" for path, leaf in leaves.arrays.items()}


def matrices_without_role(axes: AxesRules, arrays: Mapping[str, Any]) -> list[str]:
    """The leaves that have the shape of a matrix, and of which `axes` does not say what the model uses them for."""
    paths = []
    for path, leaf in arrays.items():
        if role_of(axes, path, leaf) in (None, "unknown") and layout_of(axes, path, leaf, as_matrix=True).factored:
            paths.append(path)
    return paths


def matrix_selector(owner: str, matrices: Any, axes: AxesRules) -> Any:
    return HiddenLayers(owner, axes) if matrices is None else matrices


def others_normalizer(count: jax.Array) -> Normalizer:
    return Normalizer(OTHERS_DECAY.mix(count), as_float(1e-30), threshold=as_float(1))


@jax.tree_util.register_static
class _Known(int):
    """Stays a Python number under jit, so that a loop of this length can be unrolled and differentiated."""


def checked_iterations(iterations: Any) -> int | jax.Array:
    """`optax.inject_hyperparams` traces every number, this one too."""
    check_count("iterations", iterations, 1)
    return iterations if is_traced(iterations) else _Known(iterations)
