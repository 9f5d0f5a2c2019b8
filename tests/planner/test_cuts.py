"""Cuts are optimal: nothing that brute force finds is better."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadmaster import Job
from loadmaster.config.parallelism import Parallelism
from loadmaster.config.plan import Loop, Overrides
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.planner.cost import pipeline, split
from loadmaster.planner.cost.context import Choice
from loadmaster.planner.cost.cuts import best_cuts, even_cuts, range_maxima, range_sums
from loadmaster.planner.cost.split import Chain
from loadmaster.planner.planner import Planner, PlanRequest
from loadmaster.planner.request import open_job


def every_way(units, stages):
    return [[0, *cuts, units] for cuts in itertools.combinations(range(1, units), stages - 1)]


@given(st.integers(1, 8), st.integers(1, 5), st.integers(0, 10**6))
def test_any_costs(units, stages, seed):
    random = np.random.default_rng(seed)
    costs = np.where(
        random.random((stages, units + 1, units + 1)) < 0.3, np.inf, random.normal(size=(stages, units + 1, units + 1))
    )

    def worst(bounds):
        return max(costs[stage][at] for stage, at in enumerate(itertools.pairwise(bounds)))

    found = best_cuts(costs)
    assert (worst(found) if found else np.inf) == min(map(worst, every_way(units, stages)), default=np.inf)


@given(st.lists(st.integers(0, 99), min_size=1, max_size=9))
def test_ranges(values):
    sums, maxima = range_sums(np.array(values)), range_maxima(np.array(values))
    for first, end in itertools.combinations(range(len(values) + 1), 2):
        assert (sums[first, end], maxima[first, end]) == (sum(values[first:end]), max(values[first:end]))


@pytest.fixture(scope="module")
def context(config_folder):
    source, job = open_job(str(config_folder("1b-tied")), Job(method="full", batch_size=8, max_length=2048))
    machine = select_machine(Hardware(devices="1xRTX3090+1xRTX4090+1xA6000"), list, print)
    return Planner(PlanRequest(source=source, job=job, machine=machine, overrides=Overrides(), loop=Loop())).context()


@settings(max_examples=12)
@given(st.lists(st.integers(8, 30), min_size=3, max_size=3), st.integers(0, 16), st.sampled_from([pipeline, split]))
def test_a_real_model_on_unlike_cards(context, rooms, recompute, layout):
    devices = tuple(
        replace(each, free_bytes=room << 30) for each, room in zip(context.machine.devices, rooms, strict=True)
    )
    choice = Choice(Parallelism.over(layout.__name__.rpartition(".")[2], 3), devices, 2048, recompute)
    found = layout.estimate(context, choice)

    def with_cuts(bounds):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(layout, "even_cuts" if layout is split else "best_cuts", lambda costs: bounds)
            return layout.estimate(context, choice)

    def fill(estimate):
        return max(
            estimate.footprint.needed(each.timeline.peak_bytes) / each.devices[0].free_bytes
            for each in estimate.holdings
        )

    others = [with_cuts(bounds) for bounds in every_way(18, 3)]
    if layout is split:
        assert {0, 17} <= set(found.holdings[0].units)  # The head stays with the embedding that it is tied to.
        assert fill(found) == pytest.approx(min(fill(each) for each in others if 17 in each.holdings[0].units))
    elif found.fits:
        assert found.slowest_stage_seconds == pytest.approx(
            min(each.slowest_stage_seconds for each in others if each.fits)
        )
    else:
        assert found.excess_bytes == pytest.approx(min(each.excess_bytes for each in others))


def test_a_heavy_unit_leaves_no_stage_nearly_empty():
    assert even_cuts([range_sums(np.array([1, 1, 1, 1, 1, 1, 9.0]))] * 3) == [0, 3, 6, 7]


@pytest.mark.parametrize("tokens", [2048, 8 * 2048])
def test_a_splits_peaks_for_all_ranges_are_those_of_each(context, tokens):
    devices = context.machine.devices
    chain = Chain(context, Choice(Parallelism("split", split=3), devices, tokens, 5), returns_logits=False)
    needs = chain.fills(devices)[1] * devices[1].free_bytes
    for at in itertools.combinations(range(chain.pinned, 19), 2):
        assert needs[at] == pytest.approx(chain.footprint.needed(chain.timeline(*at).peak_bytes))
