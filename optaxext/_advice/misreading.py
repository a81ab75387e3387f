"""Where an optimizer takes a leaf for what it is not: by the model if that is known, and else by shapes."""

import collections
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from optaxext._protocol.notes import Notes
from optaxext._tree.axes import DEFAULT_AXES, Axes, InferredAxes, as_code, layout_of, role_of
from optaxext._tree.layout import Layout
from optaxext._tree.paths import quote_paths

_FACTORED_SIDE = 128
_INFER = "axes=ox.infer_axes(loss_fn, params, batch)"
_NO_HIDDEN_MATRIX = ("embedding", "head", "vector")


def guesses_at_model(notes: Notes) -> bool:
    """Whether any leaf is stepped by its sizes."""
    return bool(notes.get("orthogonalised")) or any(not _is_inferred(notes, path) for path in notes.get("layout", ()))


def contradicted_defaults(notes: Notes, shapes: Mapping[str, Any], model: InferredAxes) -> Iterator[str]:
    """The leaves that were given no axes, and that the model uses otherwise than the default has it.

    `model` has the leaves that the loss leaves no doubt about. Axes that the user gave are obeyed.
    """
    rules = notes.get("axes", {})
    has_given_any = any(rule is not DEFAULT_AXES for rule in rules.values())
    wrong = collections.defaultdict(list)
    for path, layout in notes.get("layout", {}).items():
        if rules.get(path) is not DEFAULT_AXES or not _is_known(model, path):
            continue
        shape, is_matrix = shapes[path].shape, bool(notes.get("matrix", {}).get(path))
        true = layout_of(model, path, shapes[path], as_matrix=is_matrix)
        # Rules for the stacked kernels alone are a choice to step the biases beside them together.
        is_bias = len(_long_axes(shape, true.within_layer)) < 2 and not is_matrix and not layout.factored
        if _long_axes(shape, true.stack) and not (is_bias and has_given_any):
            wrong["it is a stack of layers or experts, but they would be stepped as one array"].append(path)
        elif is_matrix and true.factored and _sides(shape, layout) != _sides(shape, true):
            wrong["the optimizer would take other axes for its inputs and outputs than the model does"].append(path)
    for mistake, paths in wrong.items():
        yield f"{quote_paths(paths)}: {mistake}. {_remedy(paths[0], model)}"


def unlikely_readings(notes: Notes, shapes: Mapping[str, Any], model: InferredAxes) -> Iterator[str]:
    """What only takes memory, what shapes alone suggest, and another library's choices."""
    layouts = {path: own for path, own in notes.get("layout", {}).items() if not _is_inferred(notes, path)}
    unfactored, guessed = [], {}
    for path, layout in layouts.items():
        if not _is_known(model, path):
            guessed[path] = layout
        elif layout_of(model, path, shapes[path]).factored and _missed_factoring(layout, shapes[path].shape, False):
            unfactored.append(path)
    if unfactored:
        yield (
            f"{quote_paths(unfactored)}: a large kernel is not factored, so its second moment is as large as it is. "
            + _remedy(unfactored[0], model)
        )
    yield from _unlikely_layouts({path: own for path, own in guessed.items() if "conv" not in path.lower()}, shapes)
    if ends := [path for path in notes.get("orthogonalised", ()) if model.roles.get(path) in _NO_HIDDEN_MATRIX]:
        yield (
            f"{quote_paths(ends)}: Optax's muon orthogonalises an embedding, the output layer or a vector, which "
            f"usually go to Adam. Give them None in muon_weight_dimension_numbers, or use ox.normuon with {_INFER}."
        )


def _is_inferred(notes: Notes, path: str) -> bool:
    return role_of(notes.get("axes", {}).get(path, Axes()), path, None) is not None


def _is_known(model: InferredAxes, path: str) -> bool:
    return path in model and (model[path].rows is not None or model[path].stack != ())


def _long_axes(shape: tuple[int, ...], axes: Iterable[int]) -> list[int]:
    return [axis for axis in axes if shape[axis] > 1]


def _sides(shape: tuple[int, ...], layout: Layout) -> tuple[list[int], list[int]]:
    return _long_axes(shape, layout.rows), _long_axes(shape, layout.cols)


def _remedy(path: str, model: InferredAxes) -> str:
    rule = f"{{{json.dumps(path, ensure_ascii=False)}: {as_code(model[path])}}}"
    return f"Pass the optimizer {_INFER}, or by hand axes={rule} and so on."


def _unlikely_layouts(layouts: Mapping[str, Layout], shapes: Mapping[str, Any]) -> Iterator[str]:
    if stacks := [path for path, own in layouts.items() if _looks_stacked(own, shapes[path].shape)]:
        yield (
            f"{quote_paths(stacks)}: the first axis looks like a stack of layers or experts, but they share one clip "
            f'and one parameter scale. Pass {_INFER}. Or pass axes={{"{stacks[0]}": Axes(stack=0)}}, with a glob for '
            "all of them. If that axis counts heads, name it in rows."
        )
    if rules := {path: rule for path, own in layouts.items() if (rule := _missed_factoring(own, shapes[path].shape))}:
        path, rule = next(iter(rules.items()))
        assumes_stack = rule.stack != () and not layouts[path].stack
        condition = " if its first axis counts layers," if assumes_stack else ""
        yield (
            f"{quote_paths(rules)}: a large kernel is not factored, since no two of its axes are large enough, so its "
            f"second moment is as large as it is. Pass {_INFER}. Or,{condition} name the roles: "
            f'axes={{"{path}": {as_code(rule)}}}.'
        )


def _looks_stacked(layout: Layout, shape: tuple[int, ...]) -> bool:
    is_window = len(shape) > 3 and shape[0] == shape[1]  # of a convolution
    return layout.factored and not layout.stack and layout.matrix_axes[:1] == (0,) and shape[0] > 1 and not is_window


def _missed_factoring(layout: Layout, shape: tuple[int, ...], may_be_stack: bool = True) -> Axes | None:
    """The `Axes` that would factor a large leaf, if there is one."""
    if layout.factored or layout.is_chosen:
        return None
    free, stack = layout.within_layer, layout.stack
    if may_be_stack and not stack and len(shape) > 3 and shape[0] < _FACTORED_SIDE:
        free, stack = free[1:], free[:1]
    sizes = list(itertools.accumulate((shape[axis] for axis in free), lambda total, size: total * size))
    split = next((at + 1 for at, size in enumerate(sizes) if min(size, sizes[-1] // size) >= _FACTORED_SIDE), None)
    if split is None or len(free) < 3:
        return None
    rows, cols, layers = (axes[0] if len(axes) == 1 else axes for axes in (free[:split], free[split:], stack))
    return Axes(rows, cols, layers)
