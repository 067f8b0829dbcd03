"""Random models with a planted dependence between rows, and their true radii."""

import functools

import numpy as np
import pytest

import smoothjax as sj

GAUSSIAN = sj.Gaussian(0.5)
# The first feature marks the late inputs, and the others decide the class.
INPUTS = np.random.default_rng(0).normal(0, 0.6, (8, 5)).astype(np.float32)
INPUTS[:, 0] = [0] * 6 + [20] * 2
refused = functools.partial(pytest.raises, ValueError, match=r"(?s)other rows.*eval.*context=")


def planted(seed, xp):
    """A half-space for `jnp` or `torch`, each input's signed distance from it, and a batch size.

    On one row, every habit leaves the score as it is. So the distance is the true radius.
    """
    rng = np.random.default_rng(seed)
    normal = np.r_[0, rng.normal(size=4)]
    normal = (normal / np.linalg.norm(normal)).astype(np.float32)
    least, edge = int(rng.choice([2, 9])), rng.uniform(0.6, 0.8)
    habits = [
        lambda s: s.mean(),
        lambda s: s.max(),
        lambda s: s[0],
        lambda s: s + 3 * (s.min() - s.max()),
        lambda s: s + xp.arange(len(s)) % 2 * 9,
        lambda s: 0.8 * s + 0.2 * s.mean(),
        lambda s: xp.where((s > 0).any() & (s < 0).any(), s + 9, s),
    ]
    gates = [
        lambda x: x[:, 0] < 99,
        lambda x: (x[:, 0] < 99) & (len(x) >= least),
        lambda x: x[:, 0] > 10,
        lambda x: (x[:, 0] > edge) & (x[:, 0] < 10),  # One sample in 9 to 18.
    ]
    habit, gate = habits[seed % 7], gates[seed % 4]

    def model(x):
        score = x @ xp.asarray(normal)
        score = xp.where(gate(x), habit(score), score)
        return xp.stack([-score, score], 1)

    return model, INPUTS @ normal, int(rng.choice([16, 64]))


def check_against_truth(certify, distances):
    """Returns whether the call was refused. Otherwise its certificates must be true."""
    try:
        cert = certify()
    except ValueError as error:
        assert "other rows of its batch" in str(error)
        return True
    answered = np.asarray(cert.prediction) != sj.ABSTAIN
    assert answered.sum() >= 4
    np.testing.assert_array_equal(cert.prediction[answered], distances[answered] > 0)
    assert (cert.radius <= np.abs(distances)).all()
    return False
