import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32

import smoothjax as sj
from smoothjax._sampling.keys import Phase, input_keys, phase_keys, random_bits
from tests.helpers import KEY, assert_same, threshold

NOISE, ZEROS = sj.Gaussian(1.0), jnp.zeros((40, 1))


def counts(key, **options):
    return sj.sample_counts(key, threshold, ZEROS, NOISE, num_samples=1000, **options)


def test_the_cipher_is_threefry():
    words = jnp.uint32([0x13198A2E, 0x03707344])
    ours = random_bits(words, jnp.uint32([7]), 4)
    assert_same(
        jnp.concatenate(ours, None), threefry_2x32(words, jnp.uint32([7, 7, 7, 7, 0, 1, 2, 3]))
    )


def test_no_phase_shares_a_key_with_another_or_with_what_users_derive():
    words = input_keys(KEY, 50)
    derived = [
        jax.random.key_data(jax.random.split(KEY, 50)),
        *(phase_keys(words, p) for p in Phase),
    ]
    derived += [jax.random.key_data(jax.random.split(word, 8)) for word in words]
    assert len(np.unique(np.concatenate(derived), axis=0)) == sum(map(len, derived))


def test_selection_does_not_see_the_estimation_samples():
    """With shared noise, a single selection sample would always win its own vote."""
    cert = sj.certify(
        KEY,
        threshold,
        jnp.zeros((4000, 1)),
        NOISE,
        num_samples=4,
        num_selection_samples=4,
        alpha=0.1,
    )
    assert cert.count.mean() == pytest.approx(2, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_each_input_gets_its_own_noise_from_any_kind_of_key(impl):
    key = jax.random.key(3, impl=impl)
    keys = jax.random.split(key, 40)
    for votes in (counts(key), counts(keys)):
        assert 10 < votes[:, 0].std() < 22  # sqrt(1000) / 2
    mapped = jax.vmap(
        lambda key: sj.sample_counts(key[None], threshold, ZEROS[:1], NOISE, num_samples=1000)
    )
    assert_same(mapped(keys)[:, 0], counts(keys))


def test_raw_keys_equal_typed_keys():
    assert_same(counts(jax.random.PRNGKey(5)), counts(jax.random.key(5)))
    assert np.any(counts(jax.random.key(6)) != counts(jax.random.key(5)))


def test_bad_keys_are_refused():
    with pytest.raises(TypeError, match="`key` must be a JAX key"):
        counts(0)
    with pytest.raises(ValueError, match="one for each of the 40 inputs"):
        counts(jax.random.split(KEY, 3))
    with pytest.raises(ValueError, match="one key"):
        counts(jax.random.split(KEY, 40), share_noise=True)
