"""`smoothjax report` on logs in the published format."""

import csv
import io
from pathlib import Path

import pytest
from PIL import Image

from smoothjax._cli import main

RADII = {  # The last is that of 100,000 unanimous votes.
    "base-0.25": [0.1, 0.1, 0.1, 0.953],
    "base-0.5": [0.1, 0.1, 0.1, 1.91],
    "cat-rs-0.25": [0.1, 0.6, 0.6, 0.953],
    "cat-rs-0.5": [0.1, 0.1, 1.2, 1.91],
}
LOGS = " ".join(f"{name}.tsv" for name in RADII)


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, radii in RADII.items():
        lines = [f"{index}\t3\t3\t{radius}\t1\t0:00:01.5\n" for index, radius in enumerate(radii)]
        text = "idx\tlabel\tpredict\tradius\tcorrect\ttime\n" + "".join(lines)
        Path(f"{name}.tsv").write_text(text)

    def run(line, *columns):
        main(f"report --format csv --no-intervals --radii 0.5,1 {line}".split())
        out, err = capsys.readouterr()
        assert "Warning" not in err
        return [" ".join(row[name] for name in columns) for row in csv.DictReader(io.StringIO(out))]

    return run


def test_one_command_gives_the_table_and_the_figure(report):
    line = f"{LOGS} --group --baseline base --envelope --plot figure.png"
    assert report(line, "method", "sigma", "r=0.5", "r=1", "r=0.5 difference") == [
        "base 0.25 25.0 0.0 ",
        "cat-rs 0.25 75.0 0.0 +50.0",
        "base 0.5 25.0 25.0 ",
        "cat-rs 0.5 50.0 50.0 +25.0",
        "base  25.0 25.0 ",
        "cat-rs  75.0 50.0 ",
    ]
    width, height = Image.open("figure.png").size
    assert width > 3 * height  # Three panels in a row.


def test_methods_and_sigmas_can_be_stated(report, capsys):
    renamed = report(
        f"{LOGS} --group --every 2 --name A --name A --name B --name B", "method", "sigma"
    )
    assert renamed == ["A 0.25", "B 0.25", "A 0.5", "B 0.5"]
    Path("base-0.25.tsv").rename("a.tsv")
    Path("base-0.5.tsv").rename("b.tsv")
    assert report("a.tsv b.tsv --group --sigma 0.25,0.5", "method", "sigma") == ["a 0.25", "b 0.5"]
    for line, message in [("--group", "--sigma"), ("--sigma 1,2,3", "each of the 2 logs")]:
        with pytest.raises(SystemExit):
            report(f"a.tsv b.tsv {line}")
        assert message in capsys.readouterr().err


def test_runs_are_compared_at_one_ceiling(report, capsys):
    # Cut to 0.6, the radii sum to 0.9 and to 1.9.
    line = "base-0.25.tsv cat-rs-0.25.tsv --ceiling 0.6 --plot figure.svg"
    assert report(line, "ACR", "r=0.5", "r=1") == ["0.225 25.0 ", "0.475 75.0 "]
    for ceiling, message in [("lowest", "is not known"), ("low", "neither"), ("0", "positive")]:
        with pytest.raises(SystemExit):
            report(f"base-0.25.tsv --ceiling {ceiling}")
        assert message in capsys.readouterr().err
