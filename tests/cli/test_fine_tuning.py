"""Fine-tuning from the command line and from Python, and following a training step by step."""

import functools
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from PIL import Image

import smoothjax as sj
from smoothjax._cli import main
from tests.datasets.helpers import put
from tests.helpers import FILES
from tests.models.pretrained import save_backbone
from tests.training.helpers import weights

KEY = jax.random.key(0)  # That of the command's default seed.
NOISE = sj.Gaussian(0.25)
TUNE = "train --model backbone --data photos --sigma 0.25 --flip --out tuned"
CERTIFY = "certify --model tuned --data photos --out run.tsv"
COLOURS = {"grass": (20, 220, 20), "rose": (220, 20, 20), "sky": (20, 20, 220)}


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Each class has a colour, and each photograph a size of its own."""
    monkeypatch.chdir(tmp_path)
    save_backbone(Path("backbone"), "Dinov2Model")
    for name, colour in COLOURS.items():
        for number in range(8):
            put(Path(f"photos/{name}/{number}.png"), Image.new("RGB", (20 + number, 24), colour))


@pytest.fixture
def fit(monkeypatch):
    stand_in = mock.Mock(side_effect=lambda key, network, *_, **__: network)
    monkeypatch.setattr("smoothjax._cli.train.fit", stand_in)
    monkeypatch.setattr("smoothjax._autotrain.train.fit", stand_in)
    return stand_in


def refusal(command, capsys):
    with pytest.raises(SystemExit):
        main(command.split())
    return capsys.readouterr().err


def test_one_command_fine_tunes_as_python_does_and_certify_needs_nothing_more(photos):
    main(f"{TUNE} --image-size 8 --learning-rate 0.003".split())
    start = sj.from_transformers("backbone", num_classes=3, image_size=8)
    data = sj.datasets.image_folder("photos", like=start)
    flip = functools.partial(sj.crop_and_flip, padding=0)
    model = sj.train(KEY, *data, NOISE, model=start, learning_rate=0.003, augment=flip)
    np.testing.assert_array_equal(weights(model), weights(sj.models.load("tuned").model))
    assert model.classes == tuple(COLOURS)
    assert not start.network.head.kernel[...].any()
    assert np.all(model.network.patches.kernel[...] != start.network.patches.kernel[...])

    # The checkpoint stands alone, and a folder that lacks the first class still gets its labels.
    shutil.rmtree("backbone")
    shutil.rmtree("photos/grass")
    main(f"{CERTIFY} --num-samples 50".split())
    run = sj.read_run("run.tsv")
    assert run.label.tolist() == [1] * 8 + [2] * 8
    assert run.certified_accuracy(0.1) == 1


def test_other_photographs_are_scaled_to_the_one_size_of_the_training_folder(photos, fit):
    for name, colour in COLOURS.items():
        for number in range(2):
            put(Path(f"small/{name}/{number}.png"), Image.new("RGB", (6, 6), colour))
    main(TUNE.replace("photos", "small").split())
    tuned = sj.models.load("tuned")
    assert sj.datasets.image_folder("photos", like=tuned).inputs.shape == (24, 6, 6, 3)


def first_moves(fit):
    """How far the chosen optimiser's first step moves a weight of the head, and one of the body."""
    parameters = nnx.state(fit.call_args.args[1], nnx.Param)
    optimizer = fit.call_args.kwargs["optimizer"]
    ones = jax.tree.map(np.ones_like, parameters)
    updates, _ = optimizer.update(ones, optimizer.init(parameters), parameters)
    network = updates["network"]
    return -network["head"]["bias"][0], -network["norm"]["bias"][0]


def test_the_rate_of_the_body_follows_the_size_of_its_weights(photos, fit):
    start = sj.from_transformers("backbone", num_classes=3)
    data = sj.datasets.image_folder("photos", like=start)
    # With one step there is no warm-up, and Adam's first step is as long as its rate.
    sj.train(KEY, *data, NOISE, model=start, epochs=1, augment=None)
    head, body = first_moves(fit)
    assert head == pytest.approx(0.001, rel=0.01)
    assert 0.0001 <= round(float(body), 6) <= 0.0002  # 0.0015 times weights of about 0.1.
    assert fit.call_args.kwargs["num_samples"] == 1

    nnx.update(start, jax.tree.map(lambda weight: weight / 10, nnx.state(start, nnx.Param)))
    sj.train(KEY, *data, NOISE, model=start, epochs=1, augment=None)
    np.testing.assert_allclose(first_moves(fit), [head, body / 10], rtol=0.01)


def test_a_weight_decay_shrinks_each_weight_at_its_rate(photos, fit):
    start = sj.from_transformers("backbone", num_classes=3)
    start.network.head.bias[...] += 1
    data = sj.datasets.image_folder("photos", like=start)
    sj.train(KEY, *data, NOISE, model=start, epochs=1, augment=None, weight_decay=0.5)
    assert "weight_decay" not in fit.call_args.kwargs  # `fit` refuses it beside an optimiser.
    head, _ = first_moves(fit)
    assert head == pytest.approx(0.001 * (1 + 0.5), rel=0.01)


def test_what_is_asked_for_takes_the_place_of_the_recipe(photos, fit):
    main(f"{TUNE} --wrt head --target-radius 0.5 --dtype bfloat16".split())
    options = fit.call_args.kwargs
    assert "loss" not in options and options["num_samples"] == 2
    trained = nnx.to_flat_state(nnx.state(fit.call_args.args[1], options["wrt"]))
    assert {path[:2] for path, _ in trained} == {("network", "head")}
    tuned = sj.models.load("tuned").model
    assert tuned.network.patches.dtype == "bfloat16"

    own = optax.sgd(0.1)
    data = sj.datasets.image_folder("photos", like=tuned)
    sj.train(KEY, *data, NOISE, model=tuned, optimizer=own, loss=sj.macer_loss, augment=None)
    assert fit.call_args.kwargs["optimizer"] is own and "num_samples" not in fit.call_args.kwargs


def test_a_vit_is_fine_tuned_unless_an_earlier_release_began_its_training(photos, fit):
    sj.models.save("vit", sj.models.pretrained_vit("backbone", num_classes=3), NOISE)
    command = "train --model vit --data photos --classes sorted --image-size 8 --flip --out"
    main(f"{command} new".split())
    assert fit.call_args.kwargs["loss"] is sj.gaussian_loss
    shutil.copy(FILES / "training-v3.state", "old.state")
    main(f"{command} old".split())
    assert not fit.call_args.kwargs.keys() & {"loss", "optimizer"}


def test_data_that_do_not_suit_the_network_are_refused(photos, fit, capsys):
    data = sj.datasets.image_folder("photos", image_size=16)
    start = sj.from_transformers("backbone", num_classes=5)
    with pytest.raises(ValueError, match=r"3 classes, but `model` has 5 .*num_classes=3"):
        sj.train(KEY, *data, NOISE, model=start)
    with pytest.raises(ValueError, match="Divide them by 255"):
        sj.train(KEY, 255 * data.inputs[:], data.labels, NOISE, model=start)
    with pytest.raises(ValueError, match=r"no `nnx\.Param` to train"):
        sj.train(KEY, *data, NOISE, model=nnx.Sequential(nnx.relu))

    np.savez("bytes.npz", inputs=255 * data.inputs[:], labels=data.labels)
    assert "Divide them by 255" in refusal(TUNE.replace("photos", "bytes.npz"), capsys)
    np.savez("rows.npz", inputs=np.eye(2, dtype=np.float32), labels=[0, 1])
    assert "takes images shaped" in refusal(TUNE.replace("photos", "rows.npz"), capsys)
    assert "--revision needs" in refusal(f"{TUNE} --revision main", capsys)
    assert "need a --hold-out" in refusal(f"{TUNE} --patience 2", capsys)
    assert not fit.called


def test_python_trains_the_last_stage_of_a_cascade_and_leaves_it_alone(fit):
    shipped = sj.models.pretrained("cifar10-1.0")
    images = np.eye(2 * 32 * 32, 3, dtype=np.float32).reshape(2, 32, 32, 3)
    model = sj.train(KEY, images, [0, 1], shipped.noise, model=shipped.model)
    np.testing.assert_array_equal(weights(model), weights(shipped.model.models[-1]))
    assert model.intake.classes == shipped.classes and fit.call_args.kwargs["optimizer"] == "muon"
    # Two images cannot show that a mirror keeps their classes.
    assert shipped.model.models[-1].mirror and not model.mirror


def test_the_command_logs_each_step_once_and_stops_early_across_a_resume(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    # The classes are 40 sigmas apart, so the accuracy soon reaches 100%, and cannot rise further.
    inputs = np.float32([[0, 1], [1, 0]] * 36)
    np.savez("data.npz", inputs=inputs, labels=[0, 1] * 36)
    command = (
        "train --data data.npz --sigma 0.035 --hold-out 8 --validation-samples 50 --loss gaussian "
        "--best-by accuracy --patience 2 --log-steps --out"
    )
    main(f"{command} whole".split())
    assert "Keeping epoch 1 of 3" in capsys.readouterr().out
    assert pd.read_table("whole.steps.tsv")["step"].tolist() == list(range(1, 13))

    with mock.patch("smoothjax._cli.train.show_validation", side_effect=[None, KeyboardInterrupt]):
        assert "last finished epoch" in refusal(f"{command} parts", capsys)
    with open("parts.steps.tsv", "a") as file:
        file.write("9\t3\t0.5\t0.5\n1")  # As a kill in the third epoch would leave it.
    main(f"{command} parts".split())
    assert Path("parts.steps.tsv").read_text() == Path("whole.steps.tsv").read_text()
    np.testing.assert_array_equal(
        *(weights(sj.models.load(name).model) for name in ("whole", "parts"))
    )


@pytest.mark.slow
@pytest.mark.hub
def test_a_resnet_from_the_hub_learns_the_folder(photos):
    main(f"{TUNE} --image-size 32".replace("backbone", "timm/resnet18.a1_in1k").split())
    main(f"{CERTIFY} --num-samples 20 --every 4".split())
    assert sj.read_run("run.tsv").certified_accuracy(0) == 1
