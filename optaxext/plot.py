"""Pictures of schedules and of logged metrics. They need Matplotlib: `pip install "optaxext[plot]"`."""

import functools
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax

from optaxext._tree.checks import check_count, check_rate
from optaxext._tree.selectors import Selector, check_selector, matches, require_match

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["history", "schedules"]

_Curves = Mapping[str, tuple[np.ndarray, np.ndarray]]

_MOST_POINTS = 10_000
_MOST_MARKED_POINTS = 30
_COLUMNS = 3
_RATE_PREFIX = "learning_rate/"
# A dollar sign or a backslash in a name is not a formula.
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def schedules(schedules: Mapping[str, optax.ScalarOrSchedule], steps: int, *, log: bool = False) -> "Figure":
    """Draws each schedule from step 0 to `steps` - 1.

    ```python
    import optaxext as ox

    figure = ox.plot.schedules({"one cycle": ox.schedules.one_cycle(1e-2, 1000), "constant": 1e-3}, 1000)
    figure.savefig("schedules.png")
    ```

    Args:
        schedules: Schedules or numbers, by label.
        steps: The length of the run. One of more than 10,000 steps is sampled, most densely at its start.
        log: Whether the rate's axis is logarithmic.

    Returns:
        A Matplotlib figure.
    """
    if not (isinstance(schedules, Mapping) and schedules):
        raise ValueError(f'schedules must map labels to schedules, got {schedules!r}. Pass {{"rate": schedule}}, say.')
    check_count("steps", steps, 1, hint="Pass the length of the run.")
    at = _sampled_steps(int(steps))
    curves = {str(label): (at, _values_at(label, schedule, at)) for label, schedule in schedules.items()}
    figure = _new_figure(7.0, 4.0)
    axes = figure.add_subplot(ylabel="learning rate", yscale="log" if log else "linear")
    _draw(axes, curves, "step", legend=True)
    return figure


def history(
    list_of_metrics: Iterable[Mapping[str, Any]] | Mapping[str, Any], *, select: "Selector | None" = None
) -> "Figure":
    """Draws one panel for each metric, and one for all the learning rates.

    ```python
    import optaxext as ox

    log = [{"loss": 1 / (1 + step), "learning_rate/body": 1e-3 * step} for step in range(100)]
    ox.plot.history(log).savefig("history.png")
    ```

    Args:
        list_of_metrics: A dict of scalars for each step, as from `metrics`, or the dict of arrays that `lax.scan`
            makes of those. A name may be absent or None at some steps. If all have a "step", that is the x axis.
        select: A selector of the names to draw, such as "accumulate/*".

    Returns:
        A Matplotlib figure.
    """
    records = _as_records(list_of_metrics)
    has_steps = all(record.get("step") is not None for record in records)
    curves = _curves_of(records)
    if has_steps and len(curves) > 1:
        steps = curves.pop("step")[1]
        curves = {name: (steps[positions], values) for name, (positions, values) in curves.items()}
    panels = _panels(curves if select is None else _selected(curves, select))
    columns = min(len(panels), 2 if len(panels) == 4 else _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = _new_figure(max(6.0, 4.0 * columns), max(3.5, 2.6 * rows))
    for index, (title, own) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=figure.axes[0] if index else None)
        axes.set_title(title, fontsize="medium", **_PLAIN_TEXT)
        _draw(axes, own, "step" if index + columns >= len(panels) else "", legend=title not in own)
    return figure


def _sampled_steps(steps: int) -> np.ndarray:
    if steps <= _MOST_POINTS:
        return np.arange(steps, dtype=np.int32)
    # A warmup is a small share of a long run, and even spacing would miss its peak.
    even, early = np.linspace(0, steps - 1, _MOST_POINTS // 2), np.geomspace(1, steps - 1, _MOST_POINTS // 2)
    return np.unique(np.concatenate([even, early]).round().astype(np.int32))


def _values_at(label: str, schedule: Any, steps: np.ndarray) -> np.ndarray:
    check_rate(f'schedules["{label}"]', schedule)
    if not callable(schedule):
        return np.full(len(steps), float(schedule))
    try:
        values = np.asarray(jax.vmap(schedule)(steps), float)
    except (TypeError, IndexError):  # plain Python, which cannot be traced
        values = np.asarray([schedule(step) for step in steps.tolist()], float)
    if values.shape != steps.shape:
        raise ValueError(f'schedules["{label}"] gives shape {values.shape[1:]}. Pass one that gives a number a step.')
    return values


def _as_records(log: Any) -> Sequence[Mapping[str, Any]]:
    """Turns the dict of arrays that `lax.scan` makes into a dict for each step, and checks any other log."""
    if isinstance(log, Mapping):
        lengths = {np.shape(values)[:1] for values in log.values()}
        if len(lengths) == 1 and lengths != {()}:
            columns = [np.asarray(values) for values in log.values()]
            log = [dict(zip(log, row, strict=True)) for row in zip(*columns, strict=True)]
    records = list(log) if isinstance(log, Iterable) else [log]
    if not all(isinstance(record, Mapping) for record in records):
        raise ValueError(f"history needs a dict of metrics for each step, got {log!r:.80}. Pass [metrics(state), ...].")
    return records


def _curves_of(records: Sequence[Mapping[str, Any]]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    points: dict[str, dict[int, float]] = {}
    for position, record in enumerate(records):
        for name, value in record.items():
            if value is not None:
                points.setdefault(str(name), {})[position] = _as_number(name, position, value)
    if not points:
        raise ValueError("history got no metrics to draw. Append metrics(state) to a list at each step, and pass that.")
    return {name: (np.array(list(own)), np.array(list(own.values()))) for name, own in points.items()}


def _as_number(name: str, position: int, value: Any) -> float:
    array = np.asarray(value)
    if array.ndim or array.dtype.kind in "OSUcMm":
        raise ValueError(
            f'"{name}" must be one number, but entry {position} of the history has {value!r:.80}. '
            "Leave it out; after pmap, pass one device's values."
        )
    return float(array)


def _selected(curves: _Curves, select: Selector) -> _Curves:
    check_selector("select", select)
    require_match("select", select, {name: values for name, (_, values) in curves.items()})
    return {name: curve for name, curve in curves.items() if matches(select, name, curve[1])}


def _panels(curves: _Curves) -> list[tuple[str, _Curves]]:
    rates = {name: curve for name, curve in curves.items() if name.startswith(_RATE_PREFIX)}
    panels: list[tuple[str, _Curves]] = [(name, {name: curve}) for name, curve in curves.items() if name not in rates]
    return [("learning rates", rates), *panels] if rates else panels


def _draw(axes: "Axes", curves: _Curves, xlabel: str, *, legend: bool) -> None:
    lines = []
    for index, (label, (x, y)) in enumerate(curves.items()):
        marker = "." if len(x) <= _MOST_MARKED_POINTS else None
        # Matplotlib has ten colours.
        lines += axes.plot(x, y, label=label, marker=marker, linestyle=("-", "--", ":")[index // 10 % 3])
    axes.set_xlabel(xlabel)
    axes.locator_params("x", integer=True, nbins=6)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if legend:
        # The labels are set afterwards, since a legend drops those that start with an underscore.
        texts = axes.legend(lines, ["."] * len(lines), loc="best", fontsize="small").get_texts()
        for text, label in zip(texts, curves, strict=True):
            text.set(text=label, **_PLAIN_TEXT)


def _new_figure(width: float, height: float) -> "Figure":
    """Makes a figure without pyplot, so that it needs no display and is freed like any object."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('optaxext.plot needs Matplotlib. Install it: pip install "optaxext[plot]"') from error
    figure = Figure(figsize=(width, height), layout="constrained")
    # Without this, a notebook shows a figure only once pyplot has drawn one.
    figure._repr_png_ = functools.partial(_as_png, figure)  # type: ignore[attr-defined]
    return figure


def _as_png(figure: "Figure") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
