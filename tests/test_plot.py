import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import optaxext as ox


def drawn(figure):
    return {line.get_label(): line.get_xydata() for axes in figure.axes for line in axes.lines}


def test_each_schedule_is_drawn_at_every_step():
    curves = {"ours": ox.schedules.warmup(2.0, 4), "optax": optax.constant_schedule(0.5), "number": 3}
    figure = ox.plot.schedules(curves | {"python": lambda step: 1 if step < 2 else 0}, 5)
    assert isinstance(figure, Figure)
    expected = {"ours": [0.5, 1, 1.5, 2, 2], "optax": [0.5] * 5, "number": [3] * 5, "python": [1, 1, 0, 0, 0]}
    assert {label: xy.tolist() for label, xy in drawn(figure).items()} == {
        label: [[step, value] for step, value in enumerate(values)] for label, values in expected.items()
    }


def test_a_long_run_is_sampled_without_missing_its_warmup():
    figure = ox.plot.schedules({"rate": ox.schedules.inverse_sqrt(1.0, 100)}, 10**9, log=True)
    steps, rates = drawn(figure)["rate"].T
    assert len(steps) <= 10_000
    assert (steps[0], steps[-1]) == (0, 10**9 - 1)
    assert rates.max() == pytest.approx(1.0)
    assert figure.axes[0].get_yscale() == "log"


def test_history_draws_what_metrics_gave_whether_listed_or_scanned():
    params = {"bias": jnp.ones(2)}
    tx = ox.accumulate(ox.adafactor(0.5), 2)

    def step(state, _):
        state = tx.update(params, state, params)[1]
        return state, ox.metrics(state)

    scanned = jax.lax.scan(step, tx.init(params), length=4)[1]
    listed = [{name: values[index] for name, values in scanned.items()} for index in range(4)]
    for curves in (drawn(ox.plot.history(listed)), drawn(ox.plot.history(scanned))):
        assert curves.keys() == scanned.keys()
        assert curves["accumulate/steps"][:, 1].tolist() == [0, 1, 1, 2]
        assert curves["learning_rate/default"][:, 1].tolist() == [0.5] * 4


def test_history_places_occasional_values_at_their_steps():
    log = [{"step": 10, "loss": 3.0}, {"step": 20, "loss": np.nan, "test": 2.5}, {"step": 30, "loss": 1, "test": None}]
    curves = drawn(ox.plot.history(iter(log)))
    assert curves["test"].tolist() == [[20, 2.5]]
    np.testing.assert_array_equal(curves["loss"], [[10, 3], [20, np.nan], [30, 1]])


def test_learning_rates_share_a_panel_and_select_picks_names():
    log = [{"learning_rate/a": 1, "learning_rate/b": 2, "loss": 3, "spikes/skipped": 0}]
    figure = ox.plot.history(log, select=["learning_rate/*", "loss"])
    assert {axes.get_title(): len(axes.lines) for axes in figure.axes} == {"learning rates": 2, "loss": 1}


def test_labels_stay_text():
    names = [r"$\nocommand{$", "_hidden", "from $1 to $2"]
    legend, titles = ox.plot.schedules(dict.fromkeys(names, 1.0), 2), ox.plot.history([dict.fromkeys(names, 1.0)])
    for figure, texts in ((legend, legend.axes[0].get_legend().get_texts()), (titles, [a.title for a in titles.axes])):
        figure.savefig(io.BytesIO(), format="svg")  # mathtext would raise on the first name
        assert [text.get_text() for text in texts] == names


def test_a_figure_shows_itself_in_a_notebook():
    assert ox.plot.schedules({"rate": 1.0}, 2)._repr_png_().startswith(b"\x89PNG")


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"optaxext\[plot\]"):
        ox.plot.history([{"loss": 1.0}])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: ox.plot.schedules({}, 10), "must map labels"),
        (lambda: ox.plot.schedules(ox.schedules.relative_step(), 10), "must map labels"),
        (lambda: ox.plot.schedules({"a": 1.0}, 0), "steps must be"),
        (lambda: ox.plot.schedules({"a": "1e-3"}, 10), r'schedules\["a"\] must be a number'),
        (lambda: ox.plot.schedules({"a": lambda step: jnp.ones(2)}, 10), r"gives shape \(2,\)"),
        (lambda: ox.plot.history([]), "no metrics"),
        (lambda: ox.plot.history([{}]), "no metrics"),
        (lambda: ox.plot.history({"loss": 1.0}), "for each step"),
        (lambda: ox.plot.history([1.0, 0.5]), "for each step"),
        (lambda: ox.plot.history([{"loss": 1.0}, {"loss": np.ones(8)}]), '"loss" must be one number, but entry 1'),
        (lambda: ox.plot.history([{"loss": "1.0"}]), '"loss" must be one number'),
        (lambda: ox.plot.history([{"loss": 1.0}], select="los"), "Nearest paths: loss"),
    ],
)
def test_bad_input_is_refused_by_name(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
