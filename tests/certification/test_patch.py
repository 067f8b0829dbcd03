import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import smoothjax as sj
from smoothjax._certification.patch import largest_patch
from smoothjax._training.noisy import noisy_copies
from tests.helpers import KEY


def brightest(x):
    """Votes for the largest value that it sees, which a patch can thus set in every band."""
    return jax.nn.one_hot(x.max((1, 2)), 3)


def patched(image, side):
    """Every way to put a square on an image of the values 0 to 2."""
    height, width = image.shape
    places = itertools.product(range(height - side + 1), range(width - side + 1))
    for (top, left), values in itertools.product(places, np.ndindex((3,) * side**2)):
        copy = image.copy()
        copy[top : top + side, left : left + side] = np.reshape(values, (side, side))
        yield copy


@pytest.mark.parametrize("band", [1, 2])
def test_no_patch_inside_the_certificate_flips_it_and_a_larger_one_can(band):
    images = np.random.default_rng(0).choice(3, (40, 2, 8), p=[0.8, 0.17, 0.03])
    images[:2] = np.arange(2)[:, None, None]
    variants = np.array([[*patched(image, 1), *patched(image, 2)] for image in images])
    sides = np.where(np.arange(variants.shape[1]) < 3 * 16, 1, 2)
    everything = np.concatenate([images, variants.reshape(-1, 2, 8)])
    cert = sj.certify_patch(brightest, everything, band=band)
    size, before = np.asarray(cert.patch_size[:40]), cert.prediction[:40]
    flips = np.asarray(cert.prediction[40:].reshape(40, -1) != before[:, None])
    assert not (flips & (sides <= size[:, None])).any()
    assert {0, 1, 2} <= set(size) and flips[size == 1].any() and flips[size == 0, :48].any()
    masks = [np.roll(np.arange(8) < band, start) for start in range(8)]
    assert (cert.counts[:40] == sum(brightest(images * mask) for mask in masks)).all()


@given(st.lists(st.integers(0, 12), min_size=4, max_size=4), st.integers(1, 3))
def test_the_size_is_the_largest_that_no_transfer_of_votes_overturns(votes, band):
    """The last column is that of NaN."""
    prediction, size = (int(x[0]) for x in largest_patch(np.int32([votes]), band))
    winner = int(np.argmax(votes))
    assert prediction == (winner if any(votes) and winner < 3 else sj.ABSTAIN)

    def holds(side):
        moved = (side + band - 1) * (np.eye(4) - np.eye(4)[winner])
        return prediction >= 0 and (np.argmax(votes + moved, 1) == winner).all()

    assert (not size or holds(size)) and not holds(size + 1)


def test_training_sees_whole_bands_at_every_place():
    noise = sj.Bands(2, fill=-1, axis=2)
    copies = np.asarray(noisy_copies(KEY, np.ones((1, 3, 2, 5), np.float32), noise, 100)[0])
    assert (copies == copies[:, :1, :1]).all()
    expected = {tuple(np.roll([1, 1, -1, -1, -1], start)) for start in range(5)}
    assert set(map(tuple, copies[:, 0, 0])) == expected


def test_what_has_no_proof_is_refused():
    images, noise = jnp.zeros((16, 2, 8), int), sj.Bands(2)
    with pytest.raises(ValueError, match="Use `certify_patch`"):
        sj.certify(KEY, brightest, images, noise)
    with pytest.raises(ValueError, match="must fit along"):
        sj.certify_patch(brightest, images, band=9)
    with pytest.raises(ValueError, match="without `stop`"):
        sj.certify_dataset(KEY, brightest, images, [0] * 16, noise, stop=sj.StopWithin(1))
    with pytest.raises(ValueError, match="`target_radius` moves inputs"):
        sj.fit(KEY, nnx.Sequential(brightest), images, [0] * 16, noise, epochs=1, target_radius=1)
