import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.stats import binom, norm
from sklearn.metrics import jaccard_score

import smoothjax as sj
from smoothjax._certification import segmentation
from tests.helpers import KEY, assert_rate_at_most, assert_same, threshold

NOISE = sj.Gaussian(1.0)


def signs(x):
    """Each pixel's class is its sign, so its true radius is its size."""
    return jnp.stack([-x, x], axis=-1)


def holm(counts, n, tau, alpha):
    order, passed = np.argsort(-counts), np.zeros(len(counts), bool)
    for j, pixel in enumerate(order):
        if binom.sf(counts[pixel] - 1, n, tau) > alpha / (len(counts) - j):
            break
        passed[pixel] = True
    return passed


@pytest.fixture(scope="module")
def found():
    """Of 100 pixels, 40 are just too near to the boundary, and 40 far from it."""
    row = np.r_[[0.499] * 40, np.linspace(0.5, 1.2, 20), [-2] * 40].astype(np.float32)
    inputs = np.tile(row, (300, 1))
    return sj.certify_segmentation(KEY, signs, inputs, NOISE, radius=0.5, alpha=0.1)


def test_all_pixels_hold_together_and_the_far_ones_pass(found):
    false = (found.prediction[:, :40] != sj.ABSTAIN).any(1)
    assert_rate_at_most(false, 0.1)
    assert false.sum() >= 5 and (found.prediction[:, 60:] == 0).all()


def test_it_is_holms_procedure(found):
    counts, passed = np.asarray(found.count), np.asarray(found.prediction) != sj.ABSTAIN
    for count, ours in zip(counts[:40], passed, strict=False):
        assert (ours == holm(count, 300, norm.cdf(0.5), 0.1)).all()
    bonferroni = binom.sf(counts - 1, 300, norm.cdf(0.5)) <= 0.1 / 100
    assert passed.sum() > bonferroni.sum()


def test_two_million_pixels_need_75_samples():
    def certify(samples):
        options = {"radius": norm.ppf(0.75), "num_samples": samples}
        return lambda x: sj.certify_segmentation(KEY, signs, x, NOISE, **options)

    image = jax.ShapeDtypeStruct((1, 1024, 2048), np.float32)
    assert jax.eval_shape(certify(75), image).prediction.shape == image.shape
    with pytest.raises(ValueError, match=r"2,097,152 pixels would abstain.*num_samples=75\."):
        jax.eval_shape(certify(74), image)


@pytest.mark.slow
def test_groups_of_inputs_change_nothing_and_other_noise_works(monkeypatch):
    def model(tokens):
        return signs(jnp.tile(tokens.sum(1, keepdims=True), (1, 3)) - 0.5)

    def certify():
        return sj.certify_segmentation(KEY, model, tokens, sj.Ablation(0.2), radius=2)

    tokens = np.arange(30)[None] < np.array([[30], [0], [4], [20]])
    tokens = tokens.astype(np.int32)
    whole = certify()
    assert whole.prediction[:, 0].tolist() == [1, 0, -1, 1]
    monkeypatch.setattr(segmentation, "_GROUP", 60)
    assert_same(whole, certify())


def test_the_scores_agree_with_scikit_learn():
    guess, truth = np.random.default_rng(0).integers(-1, 3, (2, 2, 5, 5))
    found = sj.Segmentation(
        prediction=jnp.array(guess), count=jnp.array(guess), reason=0, num_classes=4
    )
    guess, known = guess[truth >= 0], truth[truth >= 0]
    assert found.pixel_accuracy(truth) == pytest.approx(np.mean(guess == known))
    expected = jaccard_score(known, guess, labels=[0, 1, 2], average="macro")
    assert found.mean_iou(truth) == pytest.approx(expected)
    with pytest.raises(ValueError, match="-1 for a pixel that is to be left out"):
        found.mean_iou(np.where(truth < 0, 255, truth))


def test_fit_learns_masks_and_passes_over_unlabelled_pixels():
    inputs = np.random.default_rng(0).choice([-2, 2], (64, 3, 3, 1)).astype(np.float32)
    truth = (inputs[..., 0] > 0).astype(int)
    masks = np.where(np.arange(3) > 0, -1, truth)  # Taken for class 0, they would outvote class 1.
    network, options = nnx.Linear(1, 2, rngs=nnx.Rngs(0)), {"epochs": 20, "progress": False}
    model = sj.fit(KEY, network, inputs, masks, NOISE, learning_rate=0.2, **options)
    assert (model(inputs).argmax(-1) == truth).all()
    with pytest.raises(ValueError, match="no `augment`"):
        sj.fit(KEY, network, inputs, masks, NOISE, augment=sj.crop_and_flip, **options)
    with pytest.raises(ValueError, match="an integer for each pixel"):
        sj.fit(KEY, network, inputs, masks[:, 0, 0], NOISE, **options)


def test_a_classifier_is_refused():
    with pytest.raises(ValueError, match=r"\[batch, height, width, classes\]"):
        sj.certify_segmentation(KEY, threshold, np.ones((1, 3), np.float32), NOISE, radius=0.1)


def test_the_picture_is_white_where_there_is_no_class():
    ax = sj.plot.segmentation(
        [[0, -1], [2, 2]], image=np.zeros((2, 2)), class_names=["a", "b", "$"]
    )
    picture = ax.images[0].get_array()
    assert (picture[0, 1] == 1).all() and (picture[0, 0] != picture[1, 0]).any()
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", r"\$", "none"]


def test_the_pixels_of_a_callback_are_audited():
    def behind_callback(mix):
        def run(x):
            return np.stack([-x, x - mix * x.mean(0)], -1)

        return lambda x: jax.pure_callback(run, jax.ShapeDtypeStruct((*x.shape, 2), x.dtype), x)

    inputs = np.full((1, 37), 4, np.float32)
    assert sj.certify_segmentation(KEY, behind_callback(0), inputs, NOISE, radius=0).count.all()
    with pytest.raises(ValueError, match="other rows"):
        sj.certify_segmentation(KEY, behind_callback(1), inputs, NOISE, radius=0)


@pytest.mark.parametrize(
    ("given", "logits", "first"),
    [
        ((1, 32, 48), (2, 32, 48), True),
        ((3, 32, 48), (3, 32, 48), True),
        ((3, 64, 64), (150, 16, 16), True),
        ((3, 32, 48), (2, 20, 44), True),
        ((40,), (5, 40), True),
        ((32, 48, 3), (32, 48, 3), False),
        ((64, 64, 3), (16, 16, 150), False),
        ((3, 32, 48), (32, 48, 2), False),
        ((16, 768), (16, 50), False),
    ],
)
def test_logits_with_the_classes_first_are_refused_until_the_caller_says_so(given, logits, first):
    def model(x):
        return jnp.zeros((len(x), *logits))

    def shape():
        def run(x):
            return sj.certify_segmentation(KEY, model, x, NOISE, radius=0).prediction

        return jax.eval_shape(run, np.zeros((1, *given), np.float32)).shape[1:]

    if first:
        with pytest.raises(ValueError, match="pass `class_axis=1`"):
            shape()
    else:
        assert shape() == logits[:-1]


def test_either_class_axis_gives_the_same_mask():
    x = np.random.default_rng(0).choice(np.float32([-9, 9]), (1, 1, 3, 5))
    found = sj.certify_segmentation(
        KEY, lambda x: jnp.concatenate([-x, x], 1), x, NOISE, radius=0.1, class_axis=1
    )
    assert found.num_classes == 2 and (found.prediction == (x[:, 0] > 0)).all()
