"""The search, against models of memory with known answers."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.search.extrapolation import Usage
from orchestrator.search.probing import Prober

GIB = 2**30


def solve(values, budget, usage, hint=None):
    """Returns the bracket at the end, and its two ends after each probe."""
    prober, ends = Prober(values, budget, hint), []
    while (value := prober.choose()) is not None:
        prober.tell(value, usage(value))
        ends.append((prober.bracket.low, prober.bracket.high))
    return prober.bracket, ends


@given(st.integers(1, 10**6), st.integers(1, 300), st.floats(-0.1, 1.1), st.integers(), st.booleans())
def test_it_is_right_within_twice_a_bisections_probes_whatever_the_peaks_say(count, step, where, seed, hinted):
    values, noise = range(step, step * count + 1, step), random.Random(seed)
    fitting = min(max(round(where * count), 0), count)

    def usage(value):
        peak = noise.randrange(1, 1000)
        return Usage({"a": peak}, peak + noise.randrange(100)) if value <= fitting * step else None

    bracket, _ = solve(values, noise.choice([1000, None]), usage, noise.choice(values) if hinted else None)
    assert (bracket.low, bracket.high) == (fitting - 1, fitting)
    assert bracket.probes <= 2 * math.ceil(math.log2(count + 1))


def gap_after_eight_probes(seed, least_slack, most_slack):
    """How far apart the bracket's ends then are, as a share. Slack is reserved memory beyond what is allocated."""
    draw = random.Random(seed)
    edge, weights, budget = round(10 ** draw.uniform(0.3, 4.99)), 4 * GIB, 24 * GIB
    bend, plateau = draw.choice([0, 0, 0.5, 0.9]), draw.choice([0, 12 * GIB])
    slack = draw.uniform(least_slack, most_slack)

    def usage(value):
        share = value / (edge + 0.5)
        growing = (budget - weights) / (1 + slack) * ((1 - bend) * share + bend * share**2)
        peaks = {"backward": int(weights + growing), "optimizer": weights + plateau}
        reserved = max(int(weights + growing * (1 + slack)), peaks["optimizer"])
        return Usage(peaks, reserved if slack else None, weights) if reserved <= budget else None

    bracket, ends = solve(range(1, 100_001), budget, usage)
    low, high = ends[:8][-1]
    assert bracket.low + 1 == edge
    return 0 if high - low == 1 else (high + 1) / (low + 1) - 1


def test_with_no_slack_eight_probes_always_come_within_two_percent():
    assert max(gap_after_eight_probes(seed, 0, 0) for seed in range(200)) <= 0.02


def test_with_a_slack_that_it_cannot_know_eight_probes_mostly_do():
    gaps = [gap_after_eight_probes(seed, 0.02, 0.3) for seed in range(200)]
    assert sum(gap <= 0.02 for gap in gaps) >= 0.75 * len(gaps)


@pytest.mark.parametrize("spare", [1.2, 2, 100])
def test_where_everything_fits_only_the_last_probe_is_large(spare):
    values = range(512, 262_145, 256)
    bracket, ends = solve(values, int(spare * values[-1]), lambda value: Usage({"a": value}, int(1.1 * value)))
    assert bracket.largest == values[-1]
    assert [low > len(values) / 2 for low, _ in ends] == [False, False, True]


@pytest.mark.parametrize(("hint", "probes"), [(500, 2), (501, 2)])
def test_a_good_hint_needs_two_probes(hint, probes):
    bracket, _ = solve(range(1, 100_001), 500, lambda value: Usage({"a": value}) if value <= 500 else None, hint)
    assert (bracket.low, bracket.probes) == (499, probes)
