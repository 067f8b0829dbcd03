import dataclasses
import json
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta, norm

import smoothjax as sj
from smoothjax._display import format_radius
from smoothjax._files.formats import describe
from smoothjax._runs.columns import header
from tests.helpers import FILES
from tests.runs.helpers import run_line

LOG = (
    "idx\tlabel\tpredict\tradius\tcorrect\ttime\n"
    "0\t3\t3\t0.48\t1\t0:00:14.03\n"
    "20\t8\t-1\t0.0\t0\t0:01:00\n"
    "40\t8\t1\t1.91\t0\t15.5\n"
    "60\t0\t0\t1.25\t1\t1:00:00.5\n"
)


def read(tmp_path, text, encoding="utf-8", **options):
    (path := tmp_path / "noise_0.50").write_bytes(text.encode(encoding))
    return sj.read_run(path, **options)


@pytest.mark.parametrize(
    "text, encoding",
    [
        (LOG, "utf-8"),
        (LOG.replace("\n", "\r\n"), "utf-8-sig"),
        (LOG.replace("\n", "\r\n"), "utf-16"),
        (LOG.replace("\n", "\r").rstrip(), "utf-8"),
        (LOG.replace("\t", ",") + ",,,,,\n\n", "utf-8"),
        (LOG.replace("\t", ";").replace(".", ","), "cp1252"),
        (LOG.upper().replace("0:00:14.03", "00:14.03"), "cp1252"),
        ('"' + LOG.replace("\t", '","').replace("\n", '"\n"')[:-1], "utf-8"),
        (LOG + " \n", "utf-8"),
        ("# " + LOG, "utf-8"),
        (LOG.replace("time", "time\ta,b,c,d,e,f,g,h"), "utf-8"),
        ("".join("\t".join(line.split()[::-1]) + "\n" for line in LOG.splitlines()), "utf-8"),
        (
            LOG.replace("\t0\t", "\t1\t", 2).replace("1.25\t1", "1.25\t2"),
            "utf-8",
        ),  # A running total.
        (LOG.replace("time", "time\tvotes").replace("15.5", "15.5\tmany"), "utf-8"),
        (LOG.replace("\t1\t0:", "\tTRUE\t0:").replace("\n20\t", "\n20.0\t"), "utf-8"),
    ],
)
def test_a_published_log_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    run = read(tmp_path, text, encoding)
    assert run.name == "noise_0.50" and run.settings == {} and run.count is None
    assert run.index.tolist() == [0, 20, 40, 60] and run.radius.tolist() == [0.48, 0, 1.91, 1.25]
    assert run.time.tolist() == [14.03, 60, 15.5, 3600.5]
    assert run.certified_accuracy([0, 0.48, 1.25, 1.5]).tolist() == [0.5, 0.5, 0.25, 0]
    assert run.average_radius() == (0.48 + 1.25) / 4 and run.abstention_rate() == 0.25


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "not a certification log"),
        (LOG.replace("predict", "guess"), "no column named `predict`.*'guess'"),
        (LOG.replace("radius", "linf_radius"), "If `linf_radius` is `radius`"),
        (LOG.replace("predict", "pred").replace("time", "prediction"), "may be `predict`"),
        (LOG.replace("1.25", "-1"), "line 5: `radius`"),
        (LOG.replace("\n60", "\nG0"), "line 5: `idx`"),
        (LOG.replace("\n40", "\nAccuracy=0.5\n40"), "line 4: `idx`"),
        (LOG.replace("time", "radius"), "more than one column that may be `radius`"),
        (LOG.replace("1.25\t1", "1.25\t0"), "line 5: `correct`"),
        (LOG.partition("\n")[0], "no rows"),
        (LOG.replace("1.91", "Jan-91"), "line 4: `radius` is 'Jan-91'"),
        (LOG.replace("1.91", "1,910"), "line 4.*thousands"),
        (LOG.replace("1.91", "inf"), "line 4.*finite"),
        (LOG.replace("1.91", ""), "line 4: `radius`"),
        (LOG.replace("\n40", "\n1.040"), "line 4: `idx`"),
        (LOG.replace("\n40", "\n20"), "line 4: `idx`"),
        (LOG.replace("1.91\t0", "1.91\t1"), "line 4: `correct`"),
        (LOG.replace("15.5", "15\t5"), "uneven"),
    ],
)
def test_a_damaged_or_ambiguous_log_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def columns(*kept):
    return "".join("\t".join(line.split()[k] for k in kept) + "\n" for line in LOG.splitlines())


@pytest.mark.parametrize(
    "text",
    [
        columns(0, 1, 2, 3, 4),
        columns(2, 1, 3).replace("-1", "abstain"),
        LOG.replace("idx", "original_idx").replace("\t-1", "\t-2"),
        "Index,True Label,Prediction,Certified radius,is_correct,Time (s)\n"
        + LOG.partition("\n")[2].replace("\t", ","),
        LOG.replace("\t0.0\t", "\t-1.0\t"),
        LOG.replace("\t0.0\t", "\tnan\t"),
        LOG.replace("\t0.0\t", "\t-1E+00\t"),
        LOG.replace("15.5", "0:15"),
        LOG.replace("\t0.0\t", "\t-4e-05\t"),
        LOG.replace("\t-1\t", "\t-1.000000000000000000e+00\t").replace("\n40", "\n4.000e+01"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_another_layout_opens_if_it_holds_what_a_table_needs(tmp_path, text):
    run = read(tmp_path, text)
    assert run.prediction.tolist() == [3, -1, 1, 0] and run.radius.tolist() == [0.48, 0, 1.91, 1.25]
    assert run.index.tolist() == ([0, 1, 2, 3] if "abstain" in text else [0, 20, 40, 60])
    assert np.isnan(run.time[2]) == ("15.5" not in text)


@pytest.mark.parametrize(
    "text, line",
    [
        ("Résumé of results\n\n" + LOG, 1),
        ("sigma\t0.5\n" + LOG, 1),
        ("# columns: idx label predict radius correct time\n" + LOG, 1),
        (LOG + "Accuracy=0.5", 6),
        (LOG + "\n# done\nTotal\t19\t3\t3.64\t2\t3690\n", 7),
        (LOG + "\t\t\t0.91\t0.5\t\n", 6),
        (LOG.replace("\t", ",") + "acc: 0.5, a, b, c, d, e, f, g\n", 6),
        (LOG.replace("\n40", "\n" + LOG.partition("\n")[0] + "\n40"), 4),
    ],
)
def test_the_user_is_told_of_each_line_that_is_no_row(tmp_path, text, line):
    with pytest.warns(UserWarning, match=f"line {line}: .* is left out"):
        assert read(tmp_path, text).radius.tolist() == [0.48, 0, 1.91, 1.25]


def test_the_top_probability_of_a_published_log_needs_sigma(tmp_path):
    with pytest.raises(ValueError, match="sigma"):
        read(tmp_path, LOG).top_probability()
    shares = read(tmp_path, LOG, sigma=0.48).top_probability()
    np.testing.assert_allclose(shares[:2], [0.841345, np.nan], rtol=1e-5)


@pytest.fixture
def ours(tmp_path):
    for name in ("run-v1.tsv", "run-v1.tsv.json"):
        shutil.copy(FILES / name, tmp_path)
    return tmp_path / "run-v1.tsv"


def test_a_log_of_format_1_opens_whole(ours):
    run = sj.read_run(ours)
    assert run.prediction.tolist() == [0, -1, 1] and run.num_samples.tolist() == [500] * 3
    assert (run.count + run.runner_up_count).tolist() == [500] * 3
    assert run.noise.sigma == 0.25 and run.settings["alpha"] == 0.001 and run.norm == 2
    assert "abstain" in repr(run) and "<table>" in run._repr_html_()


def test_titles_may_be_written_as_words(ours):
    ours.write_text(ours.read_text().replace("runner_up_count", "Runner Up Count"))
    assert sj.read_run(ours).runner_up_count.tolist() == [19, 248, 24]


def test_a_log_of_format_1_says_what_it_cannot_answer(ours):
    old = sj.read_run(ours)
    assert old.candidate.tolist() == [0, -1, 1]
    exact = 0.25 * norm.ppf(beta.ppf(1e-5, [481, 476], [20, 25]))
    np.testing.assert_allclose(old.reanalyze(alpha=1e-5).radius[::2], exact, atol=3e-5)
    ours.write_text(ours.read_text().replace("252\t248", "275\t225"))
    with pytest.raises(ValueError, match=r"version 1 .*`indices=\[29\]`"):
        sj.read_run(ours).reanalyze(alpha=0.1)


def test_a_log_of_format_1_resumes_whole_in_the_newest_format(ours):
    expected = pd.read_csv(ours, sep="\t")
    ours.write_text(ours.read_text()[:-20])
    run_line(ours, indices=[0, 29, 59])
    found = pd.read_csv(ours, sep="\t")
    expected.loc[2, "time"] = found["time"][2]
    pd.testing.assert_frame_equal(found[expected.columns], expected)
    assert found["votes"].tolist() == ["unknown", "unknown", "0=24 1=476"]
    assert sj.read_run(ours).settings["format_version"] == 5


@pytest.mark.parametrize("cut", [2, 5, 20])
def test_a_torn_line_is_left_out(ours, cut):
    ours.write_text(ours.read_text()[:-cut])
    with (
        pytest.warns(UserWarning, match="unfinished line"),
        pytest.warns(UserWarning, match="2 of its 3"),
    ):
        assert len(sj.read_run(ours)) == 2


def test_a_radius_that_a_spreadsheet_blew_up_is_caught(ours):
    ours.write_text(ours.read_text().replace("\t0\t0.", "\t0\t", 1))
    with pytest.raises(ValueError, match="ceiling"):
        sj.read_run(ours)


@pytest.mark.parametrize("key", ["ceiling", "noise", "logits"])
def test_a_missing_setting_is_named(ours, key):
    path = ours.with_name("run-v1.tsv.json")
    path.write_text(path.read_text().replace(f'"{key}"', '"other"'))
    with pytest.raises(ValueError, match=f"run-v1.tsv.json .*`{key}` is missing"):
        sj.read_run(ours)


@pytest.mark.parametrize(
    "change", [{"noise": {}}, {"shard": [0, 0]}, {"shard": 3}, {"bound": "x"}, {"behaviour": [1]}]
)
def test_a_damaged_setting_is_named(ours, change):
    path = ours.with_name("run-v1.tsv.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=f"json is damaged: `{next(iter(change))}`"):
        sj.read_run(ours)


def test_a_radius_is_checked_without_the_runner_up_and_above_the_ceiling(ours):
    table = pd.read_csv(ours, sep="\t").drop(columns="runner_up_count")
    table.assign(radius=[0.6, 0, 0.343058]).to_csv(ours, index=False)
    with pytest.warns(UserWarning, match="1 radii above"):
        np.testing.assert_allclose(sj.read_run(ours).radius, [0.365058, 0, 0.343058], atol=1.1e-6)


def test_a_doubled_column_of_counts_is_refused(ours):
    table = pd.read_csv(ours, sep="\t")
    pd.concat([table, table["count"]], axis=1).to_csv(ours, sep="\t", index=False)
    with pytest.raises(ValueError, match="more than one column that may be `count`"):
        sj.read_run(ours)


def test_a_radius_that_levels_off_is_not_taken_for_too_large(ours):
    noise, n, path = sj.Uniform(0.1), 100_000, ours.with_name("run-v1.tsv.json")
    radius = format_radius(sj.radius_from_counts(n, n, noise, alpha=0.05), 6)
    changes = {"noise": describe(noise), "num_samples": n, "alpha": 0.05, "ceiling": 0.1}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes | {"num_inputs": 1}))
    ours.write_text(header(1) + f"0\t0\t0\t{radius}\t1\t1\t{n}\t0\t{n}\tl1\n")
    with warnings.catch_warnings(action="error"):
        assert sj.read_run(ours).radius == float(radius)


def test_a_redefined_family_counts_only_if_it_gives_the_radii_of_the_run(ours):
    def define(factor):
        @dataclasses.dataclass(frozen=True)
        class Redefined(sj.Gaussian):
            weights: np.ndarray = None

            def radius(self, z):
                return super().radius(z) * factor * self.weights.min()

        return Redefined

    path = ours.with_name("run-v1.tsv.json")
    path.write_text(path.read_text().replace('"Gaussian",', '"Redefined", "weights": [1, 2],'))
    families = [define(2), define(1)]
    assert type(sj.read_run(ours).noise) is families[1]
    families.append(define(2))
    with pytest.warns(UserWarning, match="not checked"), pytest.raises(ValueError, match="Import"):
        sj.read_run(ours).reanalyze()


def test_a_newer_format_asks_for_an_upgrade(ours):
    path = ours.with_name("run-v1.tsv.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 6}))
    with pytest.raises(ValueError, match="Upgrade"):
        sj.read_run(ours)


@pytest.mark.parametrize(
    "text",
    [
        "predict,label,radius\n3,3,0.6\n4,4,0.6\nabstain,3,\nabstain,3,\n",
        "file,label,predict,radius\n1.png,3,3,0.6\n2.png,4,4,0.6\nsum.png,3,2,1\ndog.png,3,-1,\n",
    ],
)
def test_last_rows_that_begin_with_a_word_are_no_totals(tmp_path, text):
    (path := tmp_path / "log.csv").write_text(text)
    assert sj.read_run(path).certified_accuracy(0.5) == 0.5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('label,predict,radius,note\n3,3,1,"a\n3,2,1,b\n3,2,1,c"\n', "quote is not closed"),
        ("label,predict,radius\n3,2,1\nlabel,predict,radius,time\n3,3,1,1\n", "uneven rows"),
    ],
)
def test_a_log_that_would_lose_rows_is_refused(tmp_path, text, cause):
    (path := tmp_path / "log.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        sj.read_run(path)
