"""A log belongs to its model and to one writer, and keeps no secret."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from smoothjax._runs import log as log_module
from smoothjax._runs.behaviour import _fits
from tests.helpers import FILES
from tests.runs.helpers import (
    SECRET,
    SECRET_KEY,
    STOP,
    assert_equal,
    change_settings,
    close_classes,
    copy_stored,
    make_old,
    rows,
    run,
)
from tests.storage.helpers import without_flock

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*holds only")


class Editable:
    """A model behind a callback. No edit changes a fingerprint, or the logits of a black input."""

    def __init__(self):
        self.edit = lambda x: x

    def __call__(self, x):
        return jax.pure_callback(self.logits, jax.ShapeDtypeStruct((len(x), 2), x.dtype), x)

    def logits(self, x):
        score = self.edit(np.asarray(x)).mean(1) - 0.1
        return np.stack([-score, score], 1).astype(np.float32)


MODEL = Editable()
DARK = {"model": MODEL, "x": np.outer(-np.arange(8) / 20, np.ones(4, "f")), "y": [0] * 8}
EDITS = {
    "clip": lambda x: x.clip(0, 1),
    "last inputs": lambda x: np.where(x.mean(1, keepdims=True) < -0.4, -x, x),
}


@pytest.fixture(autouse=True)
def _unedited():
    MODEL.edit = lambda x: x


def contents():
    return {path: path.read_bytes() for path in Path().glob("[!.]*")}


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("edit", EDITS)
def test_a_log_is_refused_to_an_edited_model(edit, version):
    true = run("run.tsv", **DARK)
    if version < 3:
        make_old("run.tsv", version)
    MODEL.edit, before = EDITS[edit], contents()
    for options in ({"path": "run.tsv"}, {"path": "new.tsv", "reuse": "run.tsv"}):
        with pytest.raises(ValueError, match="behaviour" if version == 3 else "votes on input"):
            run(**DARK, **options)
    assert contents() == before
    MODEL.edit = lambda x: x
    assert run("run.tsv", **DARK).radius.tolist() == true.radius.tolist()
    assert sj.read_run("run.tsv").settings["behaviour"] == true.settings["behaviour"]


def test_an_edit_of_rare_samples_is_found_by_the_votes():
    options = DARK | {"x": DARK["x"] - 1, "num_samples": 4000}
    run("run.tsv", **options)
    MODEL.edit = lambda x: np.where((x[:, :1] * 1e4).astype(int) % 200 == 7, 9, x)
    with pytest.raises(ValueError, match="had 4,000 of 4,000"):
        run("run.tsv", **options)


def test_old_votes_of_a_callback_that_mixes_rows_are_refused():
    options = DARK | {"x": np.r_[DARK["x"], [[-5.0] * 4]], "y": [0] * 9}
    MODEL.edit = lambda x: np.where(x < -3, -x, x)
    run("run.tsv", **options)
    make_old("run.tsv", 2)
    MODEL.edit = lambda x: np.where((x < -3) & (len(x) > 1), -x, x)  # The same, in any batch.
    with pytest.raises(ValueError, match="votes on input 8"):
        run("run.tsv", **options)


@pytest.mark.slow
def test_a_model_of_one_batch_size_is_logged_and_resumed():
    model = jax.export.export(jax.jit(close_classes))(jax.ShapeDtypeStruct((50, 4), "f")).call
    with pytest.warns(UserWarning, match="slow"):
        counts = [run("run.tsv", model=model).count.tolist() for _ in range(2)]
    assert counts == [run().count.tolist()] * 2


@pytest.mark.slow
def test_an_edited_pytorch_module_is_refused():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        low = -9

        def forward(self, x):
            score = x.clamp(self.low).mean(1) - 0.1
            return torch.stack([-score, score], 1)

    run("run.tsv", **(options := DARK | {"model": sj.from_torch(Net())}))
    Net.low = 0
    with pytest.raises(ValueError, match="behaviour"):
        run("run.tsv", **options)


def test_a_change_of_code_is_seen_after_an_upgrade():
    versions = run("run.tsv").settings["versions"]
    change_settings("run.tsv", versions=versions | {"jax": "0.1"}, operations="other")
    assert len(run("run.tsv")) == len(run(reuse="run.tsv")) == 14
    with pytest.raises(ValueError, match="behaviour"):
        run("run.tsv", model=lambda x: close_classes(x.clip(-0.4, 0.4)))


def test_shards_of_different_models_are_not_merged():
    run("0.tsv", shard=(0, 2), **DARK)
    MODEL.edit = EDITS["clip"]
    with pytest.raises(ValueError, match="behaviour"):
        sj.merge_runs(["0.tsv", run(shard=(1, 2), **DARK)])


def test_old_shards_of_different_releases_are_merged_once_they_are_checked():
    for k in range(2):
        run(f"{k}.tsv", shard=(k, 2))
    make_old("1.tsv", 2)
    assert sj.merge_runs(["0.tsv", "1.tsv"]).settings["behaviour"] == []
    change_settings("1.tsv", operations="other")
    with pytest.raises(ValueError, match=r"compared: 1.tsv. Repeat the call"):
        sj.merge_runs(["0.tsv", "1.tsv"])
    run("1.tsv", shard=(1, 2))
    assert_equal(sj.merge_runs(["0.tsv", "1.tsv"]), run())


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_the_rounding_of_a_deep_model_in_bfloat16_is_no_change(version):
    rng = np.random.default_rng(0)
    layers = rng.normal(0, 0.08, (24, 32, 32)).astype("f")

    class Deep(Editable):
        def logits(self, x):
            x = np.tile(x, 8)
            for layer in layers:
                x = self.edit(x + self.edit(np.tanh(self.edit(x) @ self.edit(layer))))
            return x[:, :2].copy()

    options = {"model": (model := Deep()), "y": [0] * 14}
    first = run("run.tsv", **options)
    if version < 3:
        make_old("run.tsv", version)
    model.edit = lambda x: x.astype(jnp.bfloat16).astype(np.float32)
    assert (run(**options).count != first.count).any()
    assert run("run.tsv", **options).count.tolist() == first.count.tolist()


@pytest.mark.parametrize("stored", [100_000, 99_990, 99_000, 50_000, 3])
def test_the_first_votes_of_the_same_model_are_refused_with_negligible_probability(stored):
    found = np.arange(4097)
    refused = [not _fits(stored, 100_000, k, 4096, 0) for k in found.tolist()]
    assert stats.hypergeom.pmf(found, 100_000, stored, 4096)[refused].sum() < 1e-17
    assert refused[abs(math.floor(4096 * (stored / 100_000 - 0.15)))]


def test_a_job_that_has_lost_its_lease_writes_nothing_more(monkeypatch):
    append, kept = log_module.Log.append, {}

    def suspended(log, finished):
        if len(log.rows) and not kept:
            Path(".run.tsv.lease").write_text("the claim of another job")
            kept.update(contents())
        append(log, finished)

    monkeypatch.setattr(log_module.Log, "append", suspended)
    monkeypatch.setattr("smoothjax._sampling.driver.SLICE_SECONDS", 0)  # So that it appends often.
    with without_flock(), pytest.raises(ValueError, match="lost the lock file"):
        run("run.tsv")
    assert contents() == kept


def test_a_write_that_was_under_way_cannot_reach_a_log_that_was_taken_over():
    run("run.tsv")
    before = contents()
    with open("run.tsv", "ab", buffering=0) as earlier_writer:
        run("run.tsv")
        earlier_writer.write(b"a late row\n")
    assert contents() == before


def assert_no_secret(*texts):
    words = [SECRET, *divmod(SECRET, 2**32)]
    for text in texts:
        assert not any(f"{word:{base}}" in str(text) for word in words for base in "dx")


def test_a_secret_key_is_in_no_file_or_message():
    found = run("run.tsv", key=SECRET_KEY)
    with pytest.raises(ValueError, match="seed") as caught:
        run("run.tsv", key=jax.random.key(2**31 - 1))
    assert_no_secret(caught.value, found.settings, *contents().values())
    assert str(2**31 - 1) not in str(caught.value)


@pytest.mark.parametrize("name", ["run-v2-stopped.tsv", "run-v3.tsv", "run-v4.tsv"])
def test_an_unfinished_log_with_a_secret_key_is_reused_resumed_and_merged(name, monkeypatch):
    monkeypatch.setattr("smoothjax._files.formats.__version__", "later")
    options, stored = {"key": SECRET_KEY, "stop": STOP}, sj.read_run(FILES / name)
    assert (str(SECRET) in (FILES / f"{name}.json").read_text()) == ("v2" in name)
    (waiting,) = json.loads((FILES / f"{name}.waiting").read_text())["rows"]
    run("reused.tsv", reuse=FILES / name, **options)
    copy_stored(name)
    with pytest.raises(ValueError, match="seed") as caught:
        run("run.tsv", stop=STOP)
    assert len(run("run.tsv", **options)) == 14 > len(stored) > 0
    found = sj.read_run("run.tsv")
    assert found.time[:6].tolist() == stored.time.tolist()
    assert found.time[7] == float(waiting.split("\t")[5])
    sj.merge_runs("run.tsv", path="merged.tsv")
    assert rows("merged.tsv") == rows("run.tsv")
    assert_no_secret(caught.value, stored.settings, *contents().values())


def test_old_shards_merge_without_their_secret():
    for k in range(2):
        run(f"{k}.tsv", key=SECRET_KEY, shard=(k, 2))
        make_old(f"{k}.tsv", 2)
        change_settings(f"{k}.tsv", seed=SECRET)
    assert len(sj.merge_runs(["0.tsv", "1.tsv"], path="all.tsv")) == 14
    assert_no_secret(Path("all.tsv.json").read_text())
    assert len(run("all.tsv", key=SECRET_KEY)) == 14
