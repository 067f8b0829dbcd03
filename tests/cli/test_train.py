"""What `train` and `demo` refuse before they train."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import smoothjax as sj
from smoothjax._cli import main, train
from smoothjax._cli.examples import check_not_ids
from smoothjax._files.locks import locked
from tests.helpers import FILES

STATE = FILES / "training-v2.state"
TRAIN = "train --data data.npz --sigma 1 --out"


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "fit", mock.Mock(side_effect=AssertionError("It trained.")))

    def run(line, labels=(0, 1)):
        np.savez("data.npz", inputs=np.eye(2, dtype=np.float32), labels=labels)
        with pytest.raises(SystemExit):
            main(line.split())
        return capsys.readouterr().err

    return run


def test_a_second_command_is_refused_while_the_first_trains(refusal):
    def second(*_, **__):
        raise ValueError(refusal(f"{TRAIN} model --seed 1"))

    train.fit.side_effect = second
    assert ".model.lock" in refusal(f"{TRAIN} model") and train.fit.call_count == 1
    with locked("model"):
        pass


def test_a_file_that_appears_during_training_is_kept(refusal):
    train.fit.side_effect = lambda *_, **__: Path("model").write_text("theirs")
    assert "exists already" in refusal(f"{TRAIN} model")
    assert Path("model").read_text() == "theirs"


def test_an_unwritable_folder_is_found_at_once(refusal):
    assert "Cannot write data.npz/model" in refusal(f"{TRAIN} data.npz/model")


def test_id_numbers_are_refused(refusal):
    assert "ID numbers: they ask for 7,000,001" in refusal(f"{TRAIN} model", (12, 7_000_000))


def test_a_network_too_large_to_train_is_not_built(refusal, monkeypatch):
    monkeypatch.setattr("smoothjax._backend.memory._host_memory", lambda: 10**5)
    assert "Training mlp on inputs of shape (2,) needs" in refusal(f"{TRAIN} model")


def test_only_many_classes_that_are_mostly_empty_count_as_ids():
    many = np.arange(100_001)
    check_not_ids(np.array([0, 99_999]), 100_000, ())
    check_not_ids(many.repeat(2), len(many), ())
    check_not_ids(many[:2], len(many), tuple(map(str, many)))
    for labels, named in [(many, ()), (many[:2], {"a": 0, "b": 100_000})]:
        with pytest.raises(ValueError, match="ID numbers"):
            check_not_ids(labels, len(many), named)


def test_the_demo_checks_its_samples_first(refusal):
    assert "--num-samples" in refusal("demo --num-samples 3000000000")


def test_an_interrupted_training_leaves_a_checkpoint(tmp_path, monkeypatch, capsys):
    def interrupted(_, network, *__, on_epoch, **___):
        on_epoch(network, {})
        raise KeyboardInterrupt

    monkeypatch.setattr(train, "fit", interrupted)
    with pytest.raises(SystemExit):
        main(f"train --data digits --sigma 1 --out {tmp_path}/net.safetensors".split())
    assert "net.unfinished.safetensors holds the last" in capsys.readouterr().err
    assert sj.models.load(tmp_path / "net.unfinished.safetensors").noise.sigma == 1


def test_a_training_keeps_the_checkpoint_that_it_starts_from(tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(tmp_path)
    Path("net.unfinished.safetensors").write_text("kept")
    command = "train --data digits --model ./net.unfinished.safetensors --out net.safetensors"
    assert "would overwrite" in refusal(command)
    assert Path("net.unfinished.safetensors").read_text() == "kept"


def test_a_training_of_an_earlier_release_goes_on_with_its_own_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "fit", fit := mock.Mock(side_effect=ValueError))
    np.savez("data.npz", inputs=np.zeros((2, 16, 16, 3), np.float32), labels=[0, 1])
    shutil.copy(STATE, "old.state")
    for out, kind, optimizer in ("new", "FastNet", "muon"), ("old", "MLP", None):
        with pytest.raises(SystemExit):
            main(f"{TRAIN} {out}".split())
        assert type(fit.call_args.args[1]).__name__ == kind
        assert fit.call_args.kwargs.get("optimizer") == optimizer


def test_a_checkpoint_is_trained_further_with_its_own_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "fit", fit := mock.Mock(side_effect=lambda _, net, *__, **___: net))
    np.savez(
        "data.npz", inputs=np.eye(2 * 32 * 3, 32, dtype="f").reshape(2, 3, 32, 32), labels=[0, 1]
    )
    Path("new.state").write_bytes(STATE.read_bytes())
    command = "train --data data.npz --model cifar10-1.0 --dtype bfloat16 --floor 0.5 --out new"
    main(command.split())
    new, old = sj.models.load("new"), sj.models.pretrained("cifar10-1.0")
    assert (new.classes, new.noise.sigma) == (old.classes, 1)
    assert new.model.layers[0].dtype == "bfloat16" and fit.call_args.kwargs["optimizer"] == "muon"
    target = fit.call_args.kwargs["target_radius"]
    assert (target.floor, target.slack) == (0.5, 1)
    assert fit.call_args.args[2].shape == (2, 32, 32, 3)
    assert new.model.mirror  # As it was when this training began.
    main(command.replace("--out new", "--out fresh").split())
    # Two images cannot show that a mirror keeps their classes.
    assert not sj.models.load("fresh").model.mirror
    assert (new.model.layers[0].kernel[...] == old.model.models[-1].layers[0].kernel[...]).all()


def test_a_floor_needs_a_target(refusal):
    assert "needs a --target-radius" in refusal(f"{TRAIN} model --floor 0.5")


def test_a_model_that_is_nowhere_is_named(refusal):
    assert "no file, no shipped model" in refusal(f"{TRAIN} model --model cifar10")


def test_a_column_too_large_for_sigma_is_named(refusal):
    Path("data.csv").write_text("age,income,label\n30,20000,0\n50,90000,1\n")
    assert "column 'income' reaches 9e+04" in refusal("train --data data.csv --sigma 1 --out model")


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        # With all n votes, the radius is Phi^-1(0.001^(1 / n)) sigmas.
        ("0,1 --validation-samples 11", ", average radius 0.011 (11 samples certify at most 0.084"),
        ("0,1", " and 1.2% on average from 0 to 1, average radius 0.011 (2,000 samples certify"),
        ("1", " and 1.2% at 1, average radius 0.011 (2,000 samples certify at most 2.70)"),
    ],
)
def test_held_out_figures_say_what_their_samples_can_show(
    options, ending, tmp_path, monkeypatch, capsys
):
    def one_epoch(_, network, *__, on_epoch, **___):
        figures = {"validation_accuracy": 0.5, "validation_radius": 0.011}
        on_epoch(network, {"epoch": 1, "validation_target": 0.012} | figures)
        return network

    monkeypatch.setattr(train, "fit", one_epoch)
    command = f"train --data digits --sigma 1 --hold-out 9 --out {tmp_path}/net --target-radius"
    main(f"{command} {options}".split())
    assert f"Epoch 1: certified accuracy 50.0% at radius 0{ending}" in capsys.readouterr().out
