import shutil
import sys
import types

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import smoothjax as sj
from smoothjax._cli import main
from smoothjax._cli.channels import arrange_for
from smoothjax._cli.sources import Source, load_data
from smoothjax._data.classes import class_pairs
from smoothjax._data.intake import Intake
from smoothjax.datasets._text import read_classes
from tests.datasets.helpers import put
from tests.helpers import FILES, finish, python

NET = """
import jax.numpy as jnp

def make():
    def model(x):
        brightness = x.reshape(len(x), -1).mean(1) - 0.5
        return jnp.stack([-brightness, brightness], -1)
    return model

def normalised():
    return [(jnp.full((3, 4, 4), -2.0), 0)]

def broken():
    raise KeyError("no weights")
"""
CERTIFY = "certify --model net:make --data test.npz --sigma 0.5 --out run.tsv"
PIXELS = np.uint8([20, 230, 40, 250])[:, None, None, None] * np.ones((4, 4, 3), np.uint8)


@pytest.fixture
def smoothjax(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "net.py").write_text(NET)
    np.savez("test.npz", inputs=PIXELS, labels=[0, 1, 0, 1])

    def run(line, status=0):
        code = 0
        try:
            main(line.split())
        except SystemExit as error:
            code = error.code
        captured = capsys.readouterr()
        assert code == status, captured.err
        return captured

    return run


@pytest.mark.slow
def test_the_fixed_form_in_a_process_of_its_own(smoothjax):
    assert "scaled to [0, 1]" in finish(python("-m", "smoothjax", *CERTIFY.split()))
    run = sj.read_run("run.tsv")
    assert (
        run.correct.all() and run.settings["seed"] == 0 and run.settings["num_samples"] == 100_000
    )
    assert "100.0" in smoothjax(CERTIFY).out  # Another process finds the same fingerprints.


@pytest.mark.slow
def test_train_certify_resume_and_report(smoothjax, tmp_path):
    smoothjax(
        "train --data digits --sigma 0.25 --noise quantized-gaussian --levels 17 --epochs 4 "
        "--loss gaussian --out model"
    )
    command = "certify --model model --data digits --every 9 --num-samples 100 --out run.tsv"
    table = smoothjax(command).out
    assert repr(sj.read_run("run.tsv").noise) == "QuantizedGaussian(sigma=0.25, levels=17)"
    assert sj.read_run("run.tsv").certified_accuracy(0) > 0.7
    (log := tmp_path / "run.tsv").write_text(log.read_text()[:500])
    assert smoothjax(command).out == table == smoothjax("report run.tsv").out
    assert "Warning: model was trained for" in smoothjax(command + "2 --sigma 0.2").err
    both = smoothjax(
        "report run.tsv run.tsv2 --name a --name b --every 18 --envelope --format csv --plot p.png"
    ).out
    assert [line.split(",")[:2] for line in both.splitlines()[1:]] == [
        ["a", "20"],
        ["b", "20"],
        ["upper envelope", ""],
    ]
    assert Image.open("p.png").size == (900, 600) and not list(tmp_path.glob("*.state"))


@pytest.mark.slow
def test_a_folder_of_images(smoothjax, tmp_path):
    for number, pixels in enumerate(PIXELS):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number // 3 :]).convert("RGBA").save(folder / f"{number}.PNG")
    (tmp_path / "images/.ipynb_checkpoints").mkdir()
    (folder / "._1.png").write_text("not an image")
    command = CERTIFY.replace("test.npz", "images") + " --noise laplace --stop-at 0.1"
    assert "--image-size" in smoothjax(command, 1).err
    smoothjax(command + " --image-size 4")
    run = sj.read_run("run.tsv")
    assert run.prediction.tolist() == run.label.tolist() == [0, 0, 1, 1] and run.norm == 1


@pytest.mark.slow
def test_a_checkpoint_labels_a_folder_that_lacks_a_class(smoothjax, tmp_path):
    for name, colour in {"ant": "red", "bee": "lime", "cat": "blue"}.items():
        for number in range(8):
            put(tmp_path / f"all/{name}/{number}.png", Image.new("RGB", (5, 6), colour))
    smoothjax("train --data all --sigma 0.1 --epochs 8 --loss gaussian --out model")
    shutil.rmtree("all/bee")
    command = "certify --model model --num-samples 100 --every 4"
    assert "Warning" not in smoothjax(f"{command} --data all --out a.tsv").err
    run = sj.read_run("a.tsv")
    assert run.label.tolist() == run.prediction.tolist() == [0, 0, 2, 2]

    pixels = np.uint8(np.asarray(sj.datasets.image_folder("all").inputs) * 255)
    np.savez("chw.npz", x_test=pixels.transpose(0, 3, 1, 2), y_test=np.eye(3)[[0] * 8 + [2] * 8])
    assert "channels first" in smoothjax(f"{command} --data chw.npz --out a.tsv").err  # It resumes.
    shutil.move("all/cat", "all/dog")
    assert "has 'dog'" in smoothjax(f"{command} --data all --out b.tsv", 1).err
    smoothjax(f"{command} --data all --out a.tsv --classes ant,bee,dog")


def test_a_checkpoint_keeps_how_its_images_were_read(smoothjax, tmp_path, monkeypatch):
    for name, centre in {"10": 0, "2": 255}.items():
        pixels = np.pad(np.full((2, 2), centre, np.uint8), 3, constant_values=255 - centre)
        put(tmp_path / f"all/{name}/1.png", Image.fromarray(pixels))

    def skip_training(key, network, *data, state_path, **options):
        state_path.touch()
        return network

    monkeypatch.setattr("smoothjax._cli.train.fit", skip_training)
    smoothjax("train --data all --crop 2 --sigma 0.1 --out model")
    command = "certify --model model --num-samples 10 --out"
    assert "of 2 by 2 pixels" in smoothjax(f"{command} a.tsv --data all").err
    np.savez("bytes.npz", np.float32([0, 255]).repeat(4).reshape(2, 2, 2, 1), [2, 10])
    command += " b.tsv --data bytes.npz"
    assert "--classes sorted" in smoothjax(command, 1).err
    assert "--as-is" in smoothjax(f"{command} --classes sorted", 1).err
    smoothjax(f"{command} --classes sorted --as-is")
    assert sj.read_run("b.tsv").label.tolist() == [1, 0]


def test_a_named_data_set_is_labelled_by_the_names_of_the_models_classes(tmp_path):
    (tmp_path / "test_batch.bin").write_bytes(b"\3" + bytes(3072))
    source, names = Source("cifar10", {"data_dir": tmp_path}), "ship cat airplane automobile bird"
    classes = (*names.split(), "deer", "dog", "frog", "horse", "truck")
    model = types.SimpleNamespace(intake=Intake(classes=classes))
    assert load_data(source, "test", sj.Gaussian(1), model)[1].tolist() == [1]
    model.intake = Intake(classes=("tench", "goldfish"))
    with pytest.raises(ValueError, match=r"has 'airplane'.*--classes 0\.\.9"):
        load_data(source, "test", sj.Gaussian(1), model)
    assert (
        load_data(source.with_classes(read_classes("0..9")), "test", sj.Gaussian(1), model)[1] == 3
    )


@pytest.mark.slow
def test_a_table_is_trained_on_and_certified(smoothjax, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "train.csv").write_text("mass,kind,age\n" + "900,owl,3\n100,ant,5\n" * 8)
    (tmp_path / "test.csv").write_text("age;mass;kind\n3;880,5;owl\n")
    smoothjax(
        "train --data ~/train.csv --label-column kind --sigma 50,0.1 --epochs 8 --loss gaussian "
        "--out ~/model"
    )
    smoothjax("certify --model ~/model --data test.csv --num-samples 100 --out ~/run.tsv")
    run = sj.read_run("run.tsv")
    assert run.label.tolist() == run.prediction.tolist() == [1]


@pytest.mark.slow
def test_a_table_without_a_header_is_trained_on_and_certified(smoothjax, tmp_path):
    (tmp_path / "train.data").write_text("900,owl,3\n100,ant,5\n" * 8)
    (tmp_path / "birds.test").write_text("880.5,owl,3\n")
    smoothjax(
        "train --data train.data --label-column 2 --sigma 50,0.1 --epochs 8 --loss gaussian "
        "--out model"
    )
    smoothjax("certify --model model --data birds.test --num-samples 100 --out run.tsv")
    run = sj.read_run("run.tsv")
    assert run.label.tolist() == run.prediction.tolist() == [1]


def test_a_log_and_a_model_of_release_0_1_0_keep_their_numbered_folders(smoothjax, tmp_path):
    """That release trained the model, and wrote the first half of the log."""
    for number in range(12):
        put(
            tmp_path / f"data/{number}/a.png",
            Image.fromarray(np.eye(12, dtype=np.uint8)[[number]] * 255),
        )
    for file in FILES.glob("numbered-0.1.0.*"):
        shutil.copy(file, tmp_path)
    command = "certify --model numbered-0.1.0.safetensors --data data --num-samples 100 --out "
    assert "--classes sorted" in smoothjax(command + "new.tsv", 1).err
    smoothjax(command + "numbered-0.1.0.tsv")
    run = sj.read_run("numbered-0.1.0.tsv")
    assert len(run) == 12 and run.correct.all()


@pytest.mark.parametrize(
    "name, data",
    [
        ("names.txt", "\ufeffb \r\nété\r\n\r\n".encode()),
        ("names.json", '["b", "été"]'.encode("utf-16")),
        ("a,b.JSON", '{"été": 1, "b": 0}'.encode()),
    ],
)
def test_a_file_of_classes(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert dict(class_pairs(read_classes(str(tmp_path / name)))) == {"b": 0, "été": 1}
    assert read_classes("9..11") == ("9", "10", "11")


@pytest.mark.parametrize(
    "kind, arguments, given, expected",
    [
        ("MLP", [(5, 6, 3)], (3, 5, 6), (5, 6, 3)),
        ("MLP", [(3, 5, 6)], (5, 6, 3), (3, 5, 6)),
        ("MLP", [(3, 5, 6)], (3, 5, 6), (3, 5, 6)),
        ("MLP", [(5, 6, 1)], (1, 5, 6), (1, 5, 6)),
        ("ResNet", [8], (3, 5, 6), (5, 6, 3)),
        ("ResNet", [8], (3, 5, 3), (3, 5, 3)),
    ],
)
def test_channels_move_to_where_a_checkpoint_has_them(kind, arguments, given, expected):
    network = nnx.eval_shape(lambda: getattr(sj.models, kind)(*arguments, 2, rngs=nnx.Rngs(0)))
    arranged = arrange_for(network, Source("data", {}), np.zeros((2, *given)))
    assert arranged.shape == (2, *expected)


@pytest.mark.optimised
@pytest.mark.slow
def test_the_demo_shows_both_models(smoothjax):
    out = smoothjax("demo --epochs 20 --num-samples 2000").out
    plain, ours = (
        float(line.split()[-7])
        for line in out.splitlines()
        if line.startswith(("Gaussian aug", "soft radius"))
    )
    assert 0.3 < plain < ours and "samples per second" in out


@pytest.mark.parametrize(
    "line, message",
    [
        (CERTIFY.replace("0.5", "-1"), "must be positive"),
        (CERTIFY.replace("0.5", "half"), "not a number"),
        (CERTIFY.replace("--sigma 0.5", ""), "--sigma is needed"),
        (CERTIFY.replace("net:", "nowhere:"), "No module named 'nowhere'"),
        (CERTIFY.replace("make", "broken"), "no weights"),
        (CERTIFY.replace("net:make", "model.pt"), "no file model.pt"),
        (CERTIFY.replace("test.npz", "missing.npz"), "no file or folder"),
        (CERTIFY.replace("test.npz", "net.py"), "not an .npz"),
        (CERTIFY.replace("test.npz", "names.npz"), "`inputs` and `labels`"),
        (CERTIFY.replace("test.npz", "objects.npz"), "plain arrays"),
        (CERTIFY.replace("run.tsv", "net.py"), "left as it is"),
        (CERTIFY.replace("run.tsv", "net.py/run.tsv"), "net.py"),
        (CERTIFY + " --classes names.txt", "names.txt cannot be read as classes"),
        (CERTIFY + " --classes a,,b", "Entry 2"),
        (CERTIFY + " --resize 8", "--resize would have no effect"),
        (CERTIFY + " --revision v2", "--revision needs"),
        (CERTIFY.replace("test.npz", "bytes.npz"), "Divide them by 255"),
        (CERTIFY.replace("test.npz", "normalised.npz"), "pass --as-is"),
        (CERTIFY.replace("test.npz", "net:normalised"), "pass --as-is"),
        ("train --data bytes.npz --sigma 1 --out model", "pass --as-is"),
        (CERTIFY + " --noise cauchy", "no noise family"),
        (CERTIFY + " --stop-at 1 --stop-within 1", "not both"),
        ("certify", "Missing option"),
        ("train --data digits --sigma 1 --out net.py", "exists already"),
        ("report net.py", "not a certification log"),
        (f"report {FILES}/run-v1.tsv --plot run.tsv", ".png"),
    ],
)
def test_a_mistake_is_one_line(smoothjax, capsys, line, message):
    np.savez("bytes.npz", np.float32(PIXELS), [0, 1, 0, 1])
    np.savez("normalised.npz", pixel_values=PIXELS / 127.5 - 1, labels=[0, 1, 0, 1])
    np.savez("names.npz", a=[1], b=[1])
    np.savez("objects.npz", inputs=np.array([{}]), labels=[0])
    with pytest.raises(SystemExit) as exit:
        main(line.split())
    *notes, last = capsys.readouterr().err.splitlines()
    assert exit.value.code and last.startswith("Error: ") and message in last
    assert all("scaled" in note for note in notes)


@pytest.mark.parametrize("text", ['{"7": "n1", "2": "n0"}', '{"7": ["n1", "a"], "2": ["n0", "b"]}'])
def test_a_map_from_labels_to_names_is_turned_round(tmp_path, text):
    (tmp_path / "classes.json").write_text(text)
    assert read_classes(str(tmp_path / "classes.json")) == {"n1": 7, "n0": 2}


@pytest.mark.slow
def test_a_cascade_of_shipped_models_in_bfloat16(smoothjax):
    np.savez("test.npz", inputs=np.full((2, 32, 32, 3), 0.5, np.float32), labels=[0, 1])
    said = smoothjax(
        "certify --model cifar10-1.0 --then cifar10-1.0 --margins inf --dtype bfloat16 "
        "--data test.npz --num-samples 100 --out a.tsv"
    )
    assert "the stages ran on 100.0%, 100.0% of the samples" in said.err
    stages = sj.models.pretrained("cifar10-1.0", dtype="bfloat16").model.models
    assert [stage.layers[0].dtype for stage in stages] == ["bfloat16"] * 2


def test_a_device_is_checked(smoothjax, monkeypatch):
    assert smoothjax("check tails").out.count(" ok ") == 4
    monkeypatch.setattr(sj.Laplace, "draw", lambda self, bits: 0.0 * bits[0])
    assert "do not trust" in smoothjax("check tails", status=1).err


def test_memory_is_left_unmeasured_on_a_system_like_windows(smoothjax, monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.delattr("os.sysconf")
    out = smoothjax("check memory").out
    assert "not measured" in out and " ok " not in out


@pytest.mark.slow
def test_a_cut_entry_of_the_cache_is_replaced(tmp_path):
    script = """
import pathlib, sys, jax
from smoothjax._cli import main

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
main(["check", "tails"])
entries = list(pathlib.Path(sys.argv[1]).glob("*-cache"))
for entry, size in zip(entries, [0, 100]):  # One for each sampler.
    entry.write_bytes(entry.read_bytes()[:size])
jax.clear_caches()
main(["check", "tails"])
print("whole:", sum(entry.stat().st_size > 100 for entry in entries), "of", len(entries))
"""
    said = finish(python("-c", script, str(tmp_path)))
    assert "whole: 2 of 2" in said and "Warning" not in said
