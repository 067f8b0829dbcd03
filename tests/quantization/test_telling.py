"""What `quantize` says, and what checkpoints, logs, reports and the command line keep of it."""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import smoothjax as sj
from smoothjax._cli import main
from smoothjax._files.formats import read_tensors
from smoothjax._quantization.comparison import complaints
from tests.helpers import FILES, KEY
from tests.quantization.helpers import NOISE, error, quantized, weights
from tests.runs.helpers import copy_stored, rows

pytestmark = pytest.mark.filterwarnings("ignore:In .* the model is slower")

X = np.random.default_rng(0).normal(size=(12, 128)).astype(np.float32)
Y = np.arange(12) % 3
NET = """
import numpy as np
def make():
    hidden = np.random.default_rng(0).normal(size=(128, 128)).astype(np.float32)
    return lambda x: (x @ hidden)[:, :3]
"""


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model(x):
    return (x @ weights(0, 128, 128))[:, :3]


def run(model, path=None, **options):
    options = {"num_samples": 200, "progress": False} | options
    return sj.certify_dataset(KEY, model, X, Y, NOISE, path=path, **options)


def test_it_says_how_often_the_votes_agree_and_how_fast_it_is(capsys):
    fast = sj.quantize(KEY, model, X, NOISE, num_samples=2400)
    report = fast.report
    assert capsys.readouterr().out == f"{report}\n" and "int8" in str(report)
    assert report.copies == 2400 and report.speedup > 0
    noisy = (X + np.random.default_rng(1).normal(0, 0.25, (200, *X.shape))).reshape(-1, 128)
    expected = np.mean(fast(noisy).argmax(1) == model(noisy).argmax(1))
    # About 0.5% differ. The difference of two such shares has a standard error of 0.2%.
    assert abs(report.agreement - expected) < 0.008 and report.agreement < 1


def test_bad_agreement_and_a_loss_of_speed_get_advice():
    def chaotic(x):
        return jnp.sin(1000 * model(x))

    with pytest.warns(UserWarning, match='agree badly.*dtype="bfloat16"'):
        report = sj.quantize(KEY, chaotic, X, NOISE, num_samples=240, verbose=False).report
    assert 0.2 < report.agreement < 0.5  # By chance alone, a third of the votes agree.
    speeds = {"agreement": 0.99, "original_samples_per_second": 100}
    assert complaints(dataclasses.replace(report, **speeds, samples_per_second=150)) == []
    (slower,) = complaints(dataclasses.replace(report, **speeds, samples_per_second=80))
    assert "slower" in slower and "0.80" in slower and "Keep the original" in slower


def test_the_stored_checkpoint_and_log_of_version_5():
    """The log is the first half of a run of the checkpoint's model, which is `model` in int8."""
    fast = sj.models.load(FILES / "checkpoint-v5.safetensors").model
    assert fast.dtype == "int8" and 0 < error(fast(X), model(X)) < 0.03
    with pytest.warns(UserWarning, match="only 6 of its 12"):
        stored = sj.read_run(FILES / "run-v5.tsv")
    assert stored.settings["precision"] == "int8" and len(stored) == 6
    copy_stored("run-v5.tsv")
    with pytest.raises(ValueError, match=r"precision \(was int8, now float32\)"):
        run(model, "run.tsv")
    assert len(run(fast, "run.tsv")) == 12


def test_a_loaded_model_resumes_the_log_of_the_one_that_was_saved():
    fast = quantized(model, X, dtype="bfloat16")
    first = run(fast, "run.tsv")
    sj.models.save("fast", fast, NOISE, classes=["a", "b", "c"])
    again = run(sj.models.load("fast").model, "run.tsv")
    assert again.time.tolist() == first.time.tolist()
    with pytest.raises(ValueError, match="quantised to bfloat16"):
        sj.models.load("fast", dtype="float32")


@pytest.mark.parametrize("damaged", ["tensor", "step"])
def test_a_damaged_checkpoint_is_refused(damaged):
    tensors, header = read_tensors(FILES / "checkpoint-v5.safetensors")
    if damaged == "tensor":
        tensors["weights.0"] = tensors["weights.0"] * 2
    else:
        header = header.replace('"mul"', '"add"', 1)
    safetensors.numpy.save_file(tensors, "fast", {"smoothjax": header})
    with pytest.raises(ValueError, match="checksum"):
        sj.models.load("fast")


def test_a_step_that_no_checkpoint_holds_is_named():
    fast = quantized(lambda x: jnp.sort(model(x)), X)
    with pytest.raises(TypeError, match="cannot hold: `sort`"):
        sj.models.save("fast", fast, NOISE)
    assert not Path("fast").exists()


def test_reports_name_the_precision_and_seeds_must_share_it():
    fast = sj.models.load(FILES / "checkpoint-v5.safetensors").model
    runs = {"plain": run(model), "fast": run(fast)}
    runs["quick"] = sj.estimate(KEY, fast, X, Y, NOISE, num_samples=200, budget=200, progress=False)
    table = sj.report(runs, radii=[0])
    assert "fast (int8)" in table and "quick (int8) (estimate)" in table and "plain (" not in table
    with pytest.raises(ValueError, match="precisions differ: float32 and int8"):
        sj.report({"method": [runs["plain"], runs["fast"]]}, group=True)


def network(dtype):
    return sj.models.MLP((128,), 3, hidden=(16,), dtype=dtype, rngs=nnx.Rngs(0))


def as_of_version_4(log):
    path = Path(f"{log}.json")
    settings = json.loads(path.read_text()) | {"format_version": 4}
    settings["versions"]["smoothjax"] = "0.3.0"
    del settings["precision"]
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize(("own", "other"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_log_of_version_4_resumes_only_in_its_own_precision_and_gains_it(own, other):
    run(network(own), "run.tsv")
    as_of_version_4("run.tsv")
    refusal = rf"precision \(was {own}, as its logits show, now {other}\)"
    with pytest.raises(ValueError, match=refusal):
        run(network(other), "run.tsv")
    with pytest.raises(ValueError, match=refusal):
        run(network(other), "more.tsv", reuse="run.tsv", indices=range(1, 7))
    run(network(own), "run.tsv")
    assert sj.read_run("run.tsv").settings["precision"] == own


def test_a_shard_of_version_4_merges_only_with_those_of_its_own_precision():
    run(network("float32"), "0.tsv", shard=(0, 2))
    as_of_version_4("0.tsv")
    run(network("bfloat16"), "half.tsv", shard=(1, 2))
    with pytest.raises(ValueError, match=r"ran in bfloat16, but 0\.tsv records no precision"):
        sj.merge_runs(["0.tsv", "half.tsv"])


def test_shards_and_subsets_on_the_command_line_get_one_model(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    Path("quantized_net.py").write_text(NET)
    np.savez("data.npz", inputs=X, labels=Y)

    def certify(options, model="quantized_net:make --dtype int8 --sigma 0.25"):
        main(f"certify --model {model} --data data.npz --num-samples 200 --quiet {options}".split())
        return capsys.readouterr()

    said = certify("--shard 0/2 --out 0.tsv")
    (saved,) = Path().glob("int8-*.safetensors")
    assert "votes agree" in said.err and f"for the model in {saved}" in said.err
    Path("elsewhere").mkdir()  # Where it finds no saved model, and so makes its own.
    certify("--shard 1/2 --out elsewhere/1.tsv")
    sj.merge_runs(["0.tsv", "elsewhere/1.tsv"], path="whole.tsv")

    said = certify("--every 3 --out thirds.tsv")
    assert "votes agree" not in said.err and "(int8)" in said.out
    assert rows("thirds.tsv") == rows("whole.tsv")[::3]
    certify("--out direct.tsv", model=saved)
    assert rows("direct.tsv") == rows("whole.tsv")
