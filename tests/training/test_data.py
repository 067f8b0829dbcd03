"""Every kind of data gives the weights that the same examples give as arrays."""

import itertools

import numpy as np
import pytest

import smoothjax as sj
from smoothjax._training import data
from tests.helpers import KEY, assert_same
from tests.training.test_recipe import NOISE, interrupt, linear

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 2), np.uint8)
Y = np.int32(PIXELS[:, 0] > 127)


def fit(inputs, labels=None, **options):
    usual = {"epochs": 3, "target_radius": 0.2, "progress": False}
    return np.asarray(sj.fit(KEY, linear(), inputs, labels, NOISE, **usual | options).kernel[...])


class Items:
    def __init__(self, pixels=PIXELS, labels=Y):
        self.pixels, self.labels = pixels, labels

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"image": self.pixels[index], "label": self.labels[index]}


class OnDisk:
    """Like an HDF5 array that is too large for memory."""

    shape, dtype = PIXELS.shape, PIXELS.dtype

    def __len__(self):
        return 16

    def __getitem__(self, rows):
        assert np.all(np.diff(rows) > 0)
        return PIXELS[rows]


def batches(shift=0):
    for epoch in itertools.count():
        for rows in np.random.default_rng([0, 0, epoch]).permutation(16).reshape(2, 8):
            yield {"image": PIXELS[rows], "label": Y[rows], "index": rows + shift}


def test_every_kind_of_data_trains_and_resumes_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_SMALL", 0)
    expected = fit(PIXELS, Y, batch_size=8)
    assert_same(fit(OnDisk(), Y, batch_size=8), expected)
    kinds = {Items: {"batch_size": 8}, batches: {"steps_per_epoch": 2, "num_inputs": 16}}
    for make, options in kinds.items():
        options["state_path"] = tmp_path / make.__name__
        with pytest.raises(KeyboardInterrupt):
            fit(make(), on_epoch=interrupt, **options)
        assert_same(fit(make(), **options), expected)
    with pytest.raises(ValueError, match="differ: inputs"):
        fit(Items(PIXELS // 2), **kinds[Items])


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        (batches(), {}, "pass `steps_per_epoch`"),
        (batches(), {"steps_per_epoch": 2}, "needs `num_inputs`"),
        (batches(), {"steps_per_epoch": 2, "batch_size": 4}, "`batch_size` comes from"),
        (batches(16), {"steps_per_epoch": 2, "num_inputs": 16}, "`num_inputs` is 16"),
        (iter([]), {"steps_per_epoch": 2}, "ran out"),
        (iter([(PIXELS[0], 1)]), {"steps_per_epoch": 2}, "whole batches"),
        (Items(labels=2 * np.arange(16)), {}, "from 0 to 1"),
        ([(PIXELS, Y)] * 2, {}, "looks like a whole batch"),
        (PIXELS, {}, "`labels` can be None only"),
        (PIXELS.astype(int), {"labels": Y}, "floating point"),
    ],
)
def test_bad_data_is_named(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(inputs, **options)
