"""The explorer with a run: the order of the inputs, the filters, and a run of other inputs."""

import dataclasses

import numpy as np
import pytest

import smoothjax as sj
from tests.explore.helpers import POINTS, text_of
from tests.helpers import KEY, threshold

NOISE = sj.Gaussian(0.5)
LABELS = np.array([1, 1, 0, 1, 1, 1])  # Inputs 1 and 3 are wrong, and 2 is on the boundary.


def certified(inputs, **options):
    options |= {"num_samples": 1000, "progress": False}
    return sj.certify_dataset(KEY, threshold, inputs, LABELS, NOISE, **options)


@pytest.fixture(scope="module")
def run():
    return certified(POINTS)


def visited(explorer, steps):
    indices = []
    for _ in range(steps):
        indices.append(explorer.input.value)
        explorer._picker.next.click()
    return indices


def test_steps_go_from_the_worst_to_the_best_within_the_filters(run):
    explorer = sj.explore(threshold, POINTS, NOISE, run=run.select([0, 1, 2, 3, 4]))
    picker = explorer._picker
    assert visited(explorer, 7) == [3, 1, 2, 4, 0, 5, 3]  # Input 5 is not in the run.
    picker.outcome.value = "right"
    assert visited(explorer, 3) == [4, 0, 4]
    picker.least_radius.value = 0.7
    assert visited(explorer, 2) == [0, 0]
    picker.label.value = 0
    assert "No input passes the filters" in text_of(explorer)
    explorer.choose(index=5)
    assert "not in the run" in text_of(explorer)


def test_a_run_of_other_inputs_is_refused(run):
    swapped = POINTS[[0, 1, 2, 3, 5, 4]]  # No label and no answer shows this.
    for part in (run, run.select([0, 1]), certified(POINTS, every=2).select([2])):
        with pytest.raises(ValueError, match="other inputs than these: their fingerprints"):
            sj.explore(threshold, swapped, NOISE, run=part, labels=LABELS)
    with pytest.raises(ValueError, match="there are only 3"):
        sj.explore(threshold, POINTS[:3], NOISE, run=run)
    with pytest.raises(ValueError, match="gives input 0 the label 1, and `labels` has 0"):
        sj.explore(threshold, POINTS, NOISE, run=run, labels=1 - LABELS)


def test_a_run_without_a_fingerprint_must_have_the_models_answers(run):
    published = dataclasses.replace(run, settings={})
    with pytest.raises(ValueError, match="of other inputs, or of another model"):
        sj.explore(threshold, -POINTS, NOISE, run=published)
    assert "Its label is class 1" in text_of(sj.explore(threshold, POINTS, NOISE, run=published))
