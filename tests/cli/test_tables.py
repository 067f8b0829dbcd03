"""From a table with words to a log, with no Python."""

import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._cli import main

AGES = np.arange(20, 60)
INCOMES = 1000.0 * (AGES % 7)
JOBS = ["Clerk", "Self-employed", "?", "Clerk"] * 10
# In the style of UCI's adult: no header, a space after each comma, and `?` for a gap.
ROWS = [
    f"{age}, {job}, {income:g}, {1 + age % 3}, {'>50K' if age > 40 else '<=50K'}"
    for age, job, income in zip(AGES, JOBS, INCOMES, strict=True)
]
READING = "--titles age,job,income,zone,pay --label-column pay --categorical zone"
SIGMAS = np.float32([AGES.std(), 0, INCOMES.std(), 0]) / 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    (folder / "people.data").write_text("\n".join(ROWS))
    held_out = "".join(f"{row}.\n" for row in ROWS[::13])
    (folder / "people.test").write_text(f"|1x3 Cross validator\n{held_out}")
    # The ages count up, as an index would, so the features must be listed.
    options = "--columns age,job,income,zone --sigma-share 0.25 --epochs 1 --loss gaussian --quiet"
    files = ["--data", str(folder / "people.data"), "--out", str(folder / "model")]
    main(["train", *files, *READING.split(), *options.split()])
    return folder


def certify(folder, out, options="", data="people.test"):
    files = ["--model", folder / "model", "--data", folder / data, "--out", out]
    main(["certify", *map(str, files), "--num-samples", "100", "--quiet", *options.split()])
    return sj.read_run(out)


def test_the_checkpoint_remembers_all_that_the_test_file_needs(folder, tmp_path, capsys):
    np.testing.assert_allclose(sj.models.load(folder / "model").noise.sigma, SIGMAS, rtol=1e-6)
    run = certify(folder, tmp_path / "run.tsv")
    np.testing.assert_allclose(run.noise.sigma, SIGMAS, rtol=1e-6)
    assert run.label.tolist() == [0, 0, 1, 1]
    assert run.settings["columns"] == ["age", "job", "income", "zone"]
    assert run.settings["categorical"] == ["job", "zone"]
    assert "no certificate lets them change: 'job', 'zone'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options, expected",
    [
        ("--sigma-share 0.5", 2 * SIGMAS),  # Of the training table, and not of these four rows.
        ("--sigma 3", [3, 0, 3, 0]),
        ("--sigma 3,0", [3, 0, 0, 0]),
        ("--sigma 3,0,900,0 --as-is", [3, 0, 900, 0]),
    ],
)
def test_categorical_columns_stay_clean_under_other_sigmas(folder, tmp_path, options, expected):
    run = certify(folder, tmp_path / "run.tsv", options)
    np.testing.assert_allclose(run.noise.sigma, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "options, message",
    [
        ("--sigma 3,1,900,0", "Categorical columns get no noise"),
        ("--sigma 3,1,900", "2 numeric columns, ['age', 'income']"),
        ("--sigma 3 --sigma-share 0.5", "not both"),
        ("--sigma 3 --noise quantized-gaussian", "one scale for all columns"),
    ],
)
def test_noise_that_does_not_suit_the_columns_is_refused(
    folder, tmp_path, capsys, options, message
):
    with pytest.raises(SystemExit):
        certify(folder, tmp_path / "run.tsv", options)
    assert message in capsys.readouterr().err


def test_a_new_category_is_named_with_its_line(folder, tmp_path, capsys):
    (folder / "new.csv").write_text("pay,zone,income,job,age\n>50K,1,0,Clerk,44\n>50K,1,0,Pilot,45")
    with pytest.raises(SystemExit):
        certify(folder, tmp_path / "run.tsv", data="new.csv")
    assert "line 3: the column 'job' holds 'Pilot'" in capsys.readouterr().err
    assert not (tmp_path / "run.tsv").exists()


def is_self_employed():
    """A model of a user's own. In the training table, that job has the code 2."""
    return lambda x: jnp.stack([x[:, 1] != 2, x[:, 1] == 2], 1).astype(jnp.float32)


def test_a_model_of_ones_own_gets_the_codes_of_its_training_table(folder, tmp_path, capsys):
    (tmp_path / "few.data").write_text(f"{ROWS[1]}\n{ROWS[39]}\n")  # They lack the job `?`.
    files = ["--data", str(tmp_path / "few.data"), "--out", str(tmp_path / "run.tsv")]
    options = "--columns age,job,income,zone --sigma-share 0.25 --num-samples 100 --no-header"
    model = f"{__name__}:is_self_employed"
    command = ["certify", "--model", model, *files, *READING.split(), *options.split()]
    with pytest.raises(SystemExit):
        main(command)
    assert "with --like" in capsys.readouterr().err

    main([*command, "--like", str(folder / "people.data")])
    run = sj.read_run(tmp_path / "run.tsv")
    assert run.prediction.tolist() == [1, 0]
    np.testing.assert_allclose(run.noise.sigma, SIGMAS, rtol=1e-6)
