"""`train` and `certify` for a network that the user's code builds."""

import sys
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import smoothjax as sj
from smoothjax._cli import main
from tests.helpers import FILES, assert_same

OWN = """
import jax.numpy as jnp
from flax import nnx
import smoothjax as sj

def make():
    rngs, ones = nnx.Rngs(0), nnx.initializers.ones
    body, head = (nnx.Linear(2, 2, kernel_init=ones, rngs=rngs) for _ in range(2))
    return nnx.Sequential(body, nnx.Dropout(0.1, rngs=rngs), head)

def bundled():
    network = sj.models.MLP((2,), 10, hidden=(), rngs=nnx.Rngs(0))
    network.layers[0] = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    return network

def pairs():
    return [(jnp.array([0.0, 3.0]), 1), (jnp.array([3.0, 0.0]), 0), (jnp.array([3.0, 0.0]), 1)]

def weights():
    return {"kernel": jnp.ones(2)}

def identity():
    return lambda x: x

def loader():
    while True:
        yield {"inputs": jnp.eye(2), "labels": jnp.arange(2), "index": jnp.arange(2)}
"""


@pytest.mark.slow
def test_train_and_certify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own_network.py").write_text(OWN)
    labels = np.arange(40) % 2
    np.savez("data.npz", np.float32([[-2, -2], [2, 2]])[labels], labels)
    np.save("weights.npy", np.ones(40))
    train = "train --model own_network:make --data data.npz --sigma 0.3 --quiet --out model"
    certify = "certify --data data.npz --out run.tsv --model"

    def refusal(line):
        with pytest.raises(SystemExit):
            main(line.split())
        return capsys.readouterr().err

    assert "layers.0, layers.2" in refusal(f"{train} --wrt layers.")
    main(
        f"{train} --wrt layers.2 --target-radius 0,0.4 --learning-rate 0.2 --average 0.5 "
        "--epochs 2 --sample-weights weights.npy --hold-out 4 --validation-samples 100".split()
    )
    assert "Epoch 2: certified accuracy 100.0% at radius 0 and" in capsys.readouterr().out
    blank = sys.modules.pop("own_network").make()
    assert "module:factory --checkpoint" in refusal(f"{certify} model")
    assert "own_network" not in sys.modules
    monkeypatch.setattr(
        "smoothjax._cli.certifying.certify_dataset",
        spy := mock.Mock(side_effect=ValueError("Enough.")),
    )
    assert "Enough." in refusal(f"{certify} own_network:make --checkpoint model")
    trained, inputs, noise = (spy.call_args.kwargs[name] for name in ("model", "inputs", "noise"))
    assert np.all(trained(inputs).argmax(1) == labels) and noise.sigma == np.float32(0.3)
    assert_same(nnx.state(trained.layers[0]), nnx.state(blank.layers[0]))
    assert np.all(blank.layers[2].kernel[...] == 1) and trained.layers[1].deterministic


def test_a_bundled_network_with_a_new_head_trains_from_a_loader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "new_head.py").write_text(OWN)
    command = (
        "train --model new_head:bundled --data new_head:loader --sigma 0.1 --target-radius 0.1 "
        "--epochs 1 --steps-per-epoch 30 --num-inputs 2 --learning-rate 0.5 --out model"
    )
    main(command.split())
    trained = sj.models.load("model", model=sys.modules.pop("new_head").bundled()).model
    assert trained(np.eye(2, dtype=np.float32)).argmax(1).tolist() == [0, 1]


def test_a_data_set_from_a_factory_is_certified(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own_data.py").write_text(OWN)
    command = "certify --model own_data:identity --data own_data:pairs --sigma 0.1 --out run.tsv"
    main([*command.split(), "--num-samples", "100"])
    run = sj.read_run("run.tsv")
    assert run.prediction.tolist() == [1, 0, 0] and run.label.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "model, message",
    [
        ("slips.py", "pass --model net:make"),
        ("foreign.safetensors", "pass --model net:make"),
        ("slips:weights --sigma 1", "returned a dict. It must build the network"),
        ("slips:make", "pass them as --checkpoint"),
    ],
)
def test_a_newcomer_is_told_what_model_takes(model, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "slips.py").write_text(OWN)
    safetensors.numpy.save_file({"weight": np.ones(2)}, "foreign.safetensors")
    with pytest.raises(SystemExit):
        main(f"certify --data digits --out run.tsv --model {model}".split())
    assert message in capsys.readouterr().err


def test_a_checkpoint_of_format_3_opens_only_for_its_network():
    path = FILES / "checkpoint-v3.safetensors"
    checkpoint = sj.models.load(path, model=nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    assert checkpoint.model.kernel[...].tolist() == [[-1, 1], [0.5, -0.5]]
    assert checkpoint.noise.sigma == 0.25 and checkpoint.classes == ("dark", "light")
    with pytest.raises(ValueError, match="bias is not expected"):
        sj.models.load(path, model=nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)))
