"""The solver, on made-up estimates and a made-up compiler."""

import itertools
import math
import time
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optaxext._plan import progress
from optaxext._plan.candidates import Outline, all_series
from optaxext._plan.estimate import Estimate
from optaxext._plan.knapsack import Item, best_choices
from optaxext._plan.lessons import Lessons
from optaxext._plan.measures import Measures
from optaxext._plan.prices import prices_of
from optaxext._plan.search import Search
from optaxext._program.work import Work
from optaxext._rewrite.remat import Keep

MIB = 2**20
ITEMS = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 99), st.integers(0, 60)), max_size=7)


def fits(chosen, capacity):
    """While an item is alive, so are all that have at least as much beside them."""
    return all(
        item.beside_bytes + sum(other.nbytes for other in chosen if other.beside_bytes >= item.beside_bytes) <= capacity
        for item in chosen
    )


@settings(max_examples=100, deadline=None, derandomize=True)
@given(ITEMS, st.integers(0, 160))
def test_the_knapsack_saves_as_much_as_the_best_of_all_subsets(rows, capacity):
    items = [Item(str(at), *row) for at, row in enumerate(rows)]
    subsets = (own for size in range(len(items) + 1) for own in itertools.combinations(items, size))
    best = max(sum(item.seconds for item in own) for own in subsets if fits(own, capacity))
    choice = best_choices(items, capacity)[-1]
    chosen = [item for item in items if item.name in choice.names]
    assert fits(chosen, capacity)
    assert choice.seconds == sum(item.seconds for item in chosen) == best
    assert best_choices(items[::-1], capacity)[-1] == choice


class Model:
    """Its layers' inputs take 40 MiB, its logits 64, and three values that it could keep 10, 20 and 40."""

    outline, fixed_bytes = Outline(64 * MIB, 4 * MIB), 100 * MIB

    def __init__(self, error):
        self.error, self.compiled, self.estimated = error, [], set()

    def of(self, measures):
        self.estimated.add(measures)
        tile = measures.tile_bytes or 64 * MIB
        held, seconds = {None: (400, 1.0), Keep.ALL_INPUTS: (40, 1.4), Keep.SOME_INPUTS: (15, 1.8)}[measures.remat]
        peak = held * MIB + 3 * max(tile, MIB)
        items = [
            Item(str(size), size * MIB, size / 200, peak) for size in (10, 20, 40) if measures.remat is Keep.ALL_INPUTS
        ]
        return Estimate(peak, seconds + 0.1 * MIB / tile, items)

    def least_bytes(self, measures):
        return 0

    def least_seconds(self, measures):
        return 0

    def peak(self, priced):
        self.compiled.append(priced.measures)
        kept = MIB * sum(map(int, priced.measures.kept_values))
        return self.fixed_bytes + math.ceil(self.error * self.of(priced.measures.base).peak_bytes) + kept

    def plan(self, limit, lessons=None):
        search = Search(self, self.peak, margin=0.05, reserve=0.05, lessons=lessons)
        chosen = search.plan(limit)
        self.lessons = search.lessons
        return chosen, search.peaks[chosen.measures]


@pytest.mark.parametrize("error", [0.8, 1.0, 1.4])
def test_more_memory_is_never_slower_and_a_refusal_names_the_least_limit(error):
    least = Model(error).plan(1)[1]
    limits = [least - 20 * MIB, least - 1, least, *range(least + MIB, 1000 * MIB, 7 * MIB)]
    plans = [Model(error).plan(limit) for limit in limits]
    assert [peak for _, peak in plans[:2]] == [least, least]
    assert all(peak <= limit for (_, peak), limit in zip(plans[2:], limits[2:], strict=True))
    seconds = [chosen.seconds for chosen, _ in plans[2:]]
    assert seconds == sorted(seconds, reverse=True)
    assert plans[-1][0].measures == Measures()


def test_a_true_estimate_needs_one_compile():
    model = Model(1.0)
    assert model.plan(200 * MIB)[0].measures.kept_values == ("10", "40")
    assert len(model.compiled) == 1


def test_a_further_batch_finds_the_same_plan_with_fewer_estimates_and_one_compile():
    first, second = Model(1.4), Model(1.4)
    assert first.plan(200 * MIB) == second.plan(200 * MIB, first.lessons.scaled(1.0))
    assert len(second.estimated) < len(first.estimated)
    assert len(second.compiled) == 1 < len(first.compiled)


def test_lessons_that_are_wrong_for_this_batch_cause_no_refusal():
    first = Model(1.0)
    expected = first.plan(200 * MIB)
    nothing_fits = Lessons(least_bytes=dict.fromkeys(all_plans(Model.outline), math.inf))
    assert Model(1.0).plan(200 * MIB, nothing_fits) == expected


def all_plans(outline):
    return [measures for series in all_series(outline, fuses_attention=True) for measures in series]


@pytest.mark.parametrize(
    ("platform", "kind", "teraflops"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3", 989),
        ("gpu", "NVIDIA L4", 121),
        ("gpu", "NVIDIA L40S", 362),
        ("tpu", "TPU v5 lite", 197),
    ],
)
def test_a_product_takes_a_little_longer_than_its_published_time(platform, kind, teraflops):
    prices = prices_of(types.SimpleNamespace(platform=platform, device_kind=kind))
    assert 1 < prices.seconds(Work(half_flops=teraflops * 1e12)) < 1.5


def test_only_long_planning_shows_its_progress(monkeypatch, capsys):
    with progress.Progress() as quick:
        quick.now("compiling")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    with progress.Progress() as slow:
        slow.now("compiling")
        deadline, shown = time.monotonic() + 10, ""
        while "optaxext" not in shown and time.monotonic() < deadline:  # it speaks up within a stage
            time.sleep(0.01)
            shown += capsys.readouterr().err
    assert "planning for the memory limit" in shown
    assert "done" in capsys.readouterr().err
