import math
import random

import numpy
import pytest
from scipy.stats import mstats, t

from kaudit.auditor.judge.intervals import blended, grouped_interval, ratio_interval
from kaudit.auditor.model import Interval


def around(estimate, width):
    return Interval(estimate=estimate, low=estimate / width, high=estimate * width)


def test_independent_values_get_yuens_interval():
    chance = random.Random(0)
    values = [chance.gauss(0, 0.1) for _ in range(11)]
    clipped = mstats.winsorize(numpy.array(values), limits=(0.2, 0.2))
    centre, error = sum(sorted(values)[2:-2]) / 7, math.sqrt(clipped.var() * 11 / (7 * 6))
    interval = ratio_interval([values])
    assert (math.log(interval.low), math.log(interval.high)) == pytest.approx(t.interval(0.95, 6, centre, error))


def test_repeating_a_groups_value_adds_no_certainty():
    values = [0.1, -0.2, 0.05, 0.3]
    assert grouped_interval([[[each] * 50 for each in values]]).high >= ratio_interval([values]).high


def test_group_that_is_trimmed_away_still_leaves_an_interval():
    interval = grouped_interval([[[0.0, 0.01, 0.02, 0.03, 0.04, 0.05], [1.0]]])
    assert interval.low < interval.estimate < interval.high


def test_blend_follows_the_tighter_interval_but_is_wider_than_it():
    blend = blended(around(2, 1.01), around(3, 1.5))
    assert blend.estimate == pytest.approx(2, rel=0.001)
    assert 1.01 < blend.high / blend.estimate < 1.015
