"""The state of PyTorch's Adafactors. PyTorch is not imported."""

import collections
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optaxext._protocol.descriptions import Description, description_named, outermost, repack, stored_name, unpack
from optaxext._tree.axes import AxesRules, check_axes, layout_of
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.factors import Factoring, default_factoring
from optaxext._tree.paths import quote_paths
from optaxext._tree.selectors import check_selector, require_match, select
from optaxext._tree.states import require_state

_FACTORS = ("rows", "cols", "full")


class _Imported(NamedTuple):
    """One parameter's state. `arrays` has some of "rows", "cols", "full" and "momentum"."""

    step: int
    shape: tuple[int, ...]
    arrays: dict[str, np.ndarray]
    reduced: tuple[int, ...] = ()  # the axes that "rows" and "cols" lack, once they have been permuted


def from_torch(
    state_dict: Mapping[str, Any],
    paths: Sequence[str | None],
    like: Any,
    *,
    transpose: Any = None,
    axes: AxesRules | None = None,
) -> Any:
    """`like`, holding the moments and the step of Hugging Face's or PyTorch's Adafactor.

    With `presets.transformers` or `presets.torch` and the same arguments, the run goes on as it would have there.

    ```python
    import jax.numpy as jnp, numpy as np, optaxext as ox

    linear = {"step": 100, "exp_avg_sq_row": np.ones(3), "exp_avg_sq_col": np.ones(5)}  # of a (3, 5) weight
    state_dict = {"state": {0: linear}, "param_groups": [{"params": [0]}]}
    like = ox.presets.transformers().init({"kernel": jnp.ones((5, 3))})
    state = ox.interop.from_torch(state_dict, ["kernel"], like, transpose=["kernel"])
    ```

    Args:
        state_dict: `optimizer.state_dict()`, with tensors or NumPy arrays.
        paths: Our path for each of PyTorch's parameters, in the order of its `param_groups`. None leaves one out.
        like: A fresh state, with Adafactor at any depth of wrappers, groups and chains.
        transpose: A selector of the parameters whose last two axes are swapped here, as a Flax `kernel`'s are. Or a
            mapping from selector to the permutation that turns PyTorch's array into ours. A square matrix fits either
            way round, so if there is one this must be given: `[]` says that no parameter is transposed.
        axes: The optimizer's `axes`. They are needed only where axes of equal length hide which two it factors.

    Returns:
        A state with the structure of `like`.
    """
    require_state("from_torch", like)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(like)):
        raise ValueError("like is abstract, but must supply all that PyTorch's state lacks. Pass tx.init(params).")
    unfused = unpack(like)
    states = _states_by_path(state_dict, paths)
    _check_paths(states, unfused)
    imported = {path: _read(path, state) for path, state in states.items() if state}
    imported = _transposed(imported, list(states), () if transpose is None else transpose)
    converter = _Converter(imported)
    converted = converter.convert(unfused)
    if converter.problems:
        raise ValueError("PyTorch's state does not fit like:\n  " + "\n  ".join(converter.problems))
    if transpose is None:
        _refuse_square_matrices(imported)
    _check_hidden_axes(imported, axes)
    return jax.tree.map(_placed, like, repack(like, converted))


def _states_by_path(state_dict: Any, paths: Any) -> dict[str, Mapping[str, Any]]:
    """A parameter that has never had a gradient has an empty state."""
    if not (isinstance(state_dict, Mapping) and isinstance(state_dict.get("state"), Mapping)):
        raise ValueError(
            f'state_dict must be a mapping with a "state" in it, got this {type(state_dict).__name__}. '
            "Pass optimizer.state_dict(), not the model's."
        )
    if isinstance(paths, str | set) or not hasattr(paths, "__iter__"):
        raise ValueError(f"paths must be a list of paths, got {paths!r}. Pass one for each of PyTorch's parameters.")
    paths = list(paths)
    states = {str(index): state for index, state in state_dict["state"].items()}  # JSON makes strings of them
    order = [str(index) for group in state_dict.get("param_groups", ()) for index in group["params"]]
    order = order or sorted(states, key=lambda index: int(index) if index.isdigit() else 0)
    if stray := [index for index in states if index not in order]:
        raise ValueError(f"state has {quote_paths(stray)}, which param_groups lacks. Pass state_dict() unchanged.")
    if any("betas" in group for group in state_dict.get("param_groups", ())):
        raise ValueError("param_groups has betas, so the state is not Adafactor's. Pass that of an Adafactor.")
    if len(paths) != len(order):
        raise ValueError(
            f"paths has {len(paths)} entries, but PyTorch's optimizer has {len(order)} parameters. "
            "Pass one for each, in the order of its param_groups, with None for any to leave out."
        )
    if repeated := [path for path, count in collections.Counter(paths).items() if path is not None and count > 1]:
        raise ValueError(f"paths has {quote_paths(repeated)} more than once. Name each parameter once.")
    return {path: states.get(index, {}) for path, index in zip(paths, order, strict=True) if path is not None}


def _check_paths(states: Mapping[str, Mapping[str, Any]], like: Any) -> None:
    moments = outermost(like, _has_factors)
    if not moments:
        raise ValueError("like holds no Adafactor state of optaxext. Pass presets.transformers().init(params), say.")
    known = [path for state in moments for path in (*state.rows, *state.full)]
    if unknown := [path for path, state in states.items() if state and path not in known]:
        nearest = quote_paths(difflib.get_close_matches(str(unknown[0]), known, cutoff=0))
        raise ValueError(
            f"paths has {quote_paths(unknown)}, which no Adafactor in like trains. Nearest paths: {nearest}. "
            "Put None in place of a parameter to leave out."
        )
    if absent := [path for path in known if path not in states]:
        raise ValueError(f"like trains {quote_paths(absent)}, which paths lacks. Name every parameter of Adafactor's.")


def _read(path: str, state: Mapping[str, Any]) -> _Imported:
    own = {name: _as_numpy(value) for name, value in state.items() if value is not None}
    if "row_var" in own and "col_var" in own:
        arrays = {"rows": own["row_var"][..., 0], "cols": own["col_var"][..., 0, :]}
    elif "exp_avg_sq_row" in own and "exp_avg_sq_col" in own:
        arrays = {"rows": own["exp_avg_sq_row"], "cols": own["exp_avg_sq_col"]}
    else:
        full = own.get("variance", own.get("exp_avg_sq"))
        # Adam has an exp_avg_sq too, but for matrices as well.
        arrays = {} if full is None or full.ndim > 1 else {"full": full}
    if not arrays or "step" not in own:
        raise ValueError(
            f"PyTorch's state of \"{path}\" has {quote_paths(state)}, so it is not Adafactor's. "
            "Pass that of transformers' Adafactor or of torch.optim.Adafactor."
        )
    shape = arrays["full"].shape if "full" in arrays else arrays["rows"].shape + arrays["cols"].shape[-1:]
    momentum = {"momentum": own["exp_avg"]} if "exp_avg" in own else {}
    return _Imported(int(own["step"].item()), shape, arrays | momentum)


def _as_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    return np.asarray(value)


def _transposed(imported: Mapping[str, _Imported], paths: list[str], transpose: Any) -> dict[str, _Imported]:
    shapes = {path: imported[path].shape if path in imported else () for path in paths}
    leaves = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}
    selectors = list(transpose) if isinstance(transpose, list | tuple | set | frozenset) else [transpose]
    rules = transpose.items() if isinstance(transpose, Mapping) else [(selector, None) for selector in selectors]
    orders: dict[str, Any] = {}
    for selector, order in rules:
        check_selector("transpose", selector)
        require_match("transpose", selector, leaves)
        orders = dict.fromkeys(select(selector, leaves), order) | orders
    return {path: _permuted(path, own, orders[path]) if path in orders else own for path, own in imported.items()}


def _permuted(path: str, own: _Imported, order: Any) -> _Imported:
    """`own` for `parameter.transpose(order)`. None swaps the last two axes."""
    axes = list(range(len(own.shape)))
    order = [*axes[:-2], *axes[-2:][::-1]] if order is None else order
    if not (isinstance(order, list | tuple) and sorted(order) == axes):
        raise ValueError(f'transpose has {order!r} for "{path}" of shape {own.shape}. Pass a permutation of {axes}.')
    arrays = {name: array.transpose(order) for name, array in own.arrays.items() if name in ("full", "momentum")}
    factors = {}
    if "rows" in own.arrays:
        # Each factor lacks the axis that it averages over. Ours is the row factor if that is the later of the two.
        factors = {
            order.index(lacks): np.expand_dims(own.arrays[name], lacks).transpose(order).squeeze(order.index(lacks))
            for name, lacks in (("rows", axes[-1]), ("cols", axes[-2]))
        }
        arrays |= {"rows": factors[max(factors)], "cols": factors[min(factors)]}
    return _Imported(own.step, tuple(own.shape[axis] for axis in order), arrays, tuple(sorted(factors, reverse=True)))


def _refuse_square_matrices(imported: Mapping[str, _Imported]) -> None:
    if square := [path for path, own in imported.items() if len(own.shape) > 1 and own.shape[-2] == own.shape[-1] > 1]:
        raise ValueError(
            f"{quote_paths(square)}: a square matrix fits either way round, and the wrong way makes steps far off. "
            f'Pass transpose=["{square[0]}", ...] for those whose axes are swapped here, as a Flax kernel\'s are, or '
            "transpose=[] if there are none."
        )


def _check_hidden_axes(imported: Mapping[str, _Imported], axes: AxesRules | None) -> None:
    """Where the shapes in `like` cannot show that it factors the two axes that PyTorch did, `axes` must."""
    if axes is not None:
        check_axes(axes)
    for path, own in imported.items():
        if not _fits_default_axes_wrongly(own):
            continue
        cols, rows = own.reduced
        layout = None if axes is None else layout_of(axes, path, jax.ShapeDtypeStruct(own.shape, np.float32))
        if layout is None or (layout.rows, layout.cols) != ((rows,), (cols,)):
            raise ValueError(
                f'"{path}" has axes of equal length, which hide whether like factors the two that PyTorch did. Pass '
                f'axes={{"{path}": Axes(rows={rows}, cols={cols})}}, both to the optimizer and to from_torch.'
            )


def _fits_default_axes_wrongly(own: _Imported) -> bool:
    """Whether an optimizer with no `axes` would factor other axes, and yet keep factors of the same shapes."""
    if not own.reduced:
        return False
    theirs, last_two = Factoring(own.shape, own.reduced), Factoring(own.shape, (len(own.shape) - 1, len(own.shape) - 2))
    alike = [usual for usual in (last_two, default_factoring(own.shape)) if usual.factor_shapes == theirs.factor_shapes]
    return any(own.shape[a] > 1 and a != b for usual in alike for a, b in zip(usual.reduced, own.reduced, strict=True))


class _Converter:
    """Fills in a state, and collects all that does not fit."""

    def __init__(self, imported: Mapping[str, _Imported]) -> None:
        self._imported = imported
        self.problems: list[str] = []

    def convert(self, tree: Any) -> Any:
        """Schedules beside an Adafactor, in its group or its chain, go on from its step."""
        step = max((own.step for own in self._within(tree).values()), default=None)

        def convert_node(node: Any) -> Any:
            if not (facts := _facts(node)).name:
                return node
            if _has_factors(node):
                return self._moments(node)
            if facts.resuming.clocks and facts.inner:  # a group, whose step is that of its own parameters
                node = _at_step(node, max((own.step for own in self._within(node).values()), default=None))
            elif facts.resuming.clocks or facts.resuming.restart:
                node = _at_step(node, step)
            if "momentum" in facts.mirrors:
                node = node._replace(momentum=self._momentum(node))
            return node._make((self.convert if facts.resuming.clocks and facts.inner else visit)(tuple(node)))

        def visit(part: Any) -> Any:
            return jax.tree.map(convert_node, part, is_leaf=lambda node: bool(_facts(node).name))

        return visit(tree)

    def _within(self, tree: Any) -> dict[str, _Imported]:
        paths = (path for state in outermost(tree, _has_factors) for path in (*state.rows, *state.full))
        return {path: self._imported[path] for path in paths if path in self._imported}

    def _moments(self, state: Any) -> Any:
        imported = self._within(state)
        steps = {own.step: path for path, own in imported.items()}
        if len(steps) > 1:
            examples = ", ".join(f'"{path}" is at step {step}' for step, path in steps.items())
            self.problems.append(f'{examples}, but they share one count. Put them in groups, or set each "step" alike.')
        for path, own in imported.items():
            if ("rows" in own.arrays) != (path in state.rows):
                self.problems.append(
                    f'"{path}" is factored {"here" if path in state.rows else "in PyTorch"} only. '
                    "Use presets.transformers or presets.torch, which factor the last two axes of every matrix."
                )
        fields = {name: self._filled(name, getattr(state, name)) for name in _FACTORS}
        return _at_step(state._replace(**fields), max(steps, default=None))

    def _momentum(self, state: Any) -> dict[str, Any]:
        imported = self._within(state)
        if getattr(state, "momentum_scales", None):
            self.problems.append("like keeps its momentum in blocks, as PyTorch does not. Pass no dtype_momentum.")
        elif getattr(state, "momentum_before_rate", None):
            self.problems.append(
                "like averages before the rate, as neither Adafactor of PyTorch's does. Use its preset."
            )
        elif odd := [path for path, own in imported.items() if ("momentum" in own.arrays) != (path in state.momentum)]:
            where = "here" if state.momentum else "in PyTorch"
            self.problems.append(f"{quote_paths(odd)}: there is momentum {where} only. Pass the same beta1 as there.")
        return self._filled("momentum", state.momentum)

    def _filled(self, name: str, field: Mapping[str, Any]) -> dict[str, Any]:
        filled = dict(field)
        for path, node in field.items():
            if path not in self._imported or name not in self._imported[path].arrays:
                continue
            own, like = self._imported[path], unbox(node)
            array = own.arrays[name]
            # Flax splits an axis of an attention kernel into heads.
            is_split = len(own.shape) <= 2 and array.ndim < like.ndim and array.size == like.size
            if array.shape == like.shape or is_split:
                filled[path] = rebox(node, np.array(array, like.dtype).reshape(like.shape))
            else:
                self.problems.append(
                    f'"{path}" has {name} of shape {array.shape} in PyTorch, but {like.shape} here. '
                    "Check the order of paths, and whether transpose should select it."
                )
        return filled


def _facts(node: Any) -> Description:
    return description_named(stored_name(node))


def _has_factors(node: Any) -> bool:
    return set(_FACTORS) <= set(_facts(node).mirrors)


def _at_step(state: Any, step: int | None) -> Any:
    count = unbox(state.count)
    return state if step is None else state._replace(count=rebox(state.count, np.full(count.shape, step, count.dtype)))


def _placed(like: Any, value: Any) -> Any:
    if not isinstance(like, jax.Array):
        return value
    # The copy keeps `like` alive when the result is donated.
    return like.copy() if value is like else jax.device_put(value, like.sharding if like.committed else None)
