"""The auditor's page: what it says of each kind of run, its figures, and users' text."""

import dataclasses
import html.parser
import math
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import smoothjax as sj
from smoothjax._cli import main
from tests.browsing import CHROMIUM, QUIET, needs_chromium
from tests.helpers import FILES, KEY, exact_score
from tests.reports.helpers import make
from tests.reports.incomes import INCOME, LABELS, TABLE, certify_incomes

HOSTILE = '</bdi></td><script>alert(1)</script><img src=x onerror="y">{{ 7 * 7 }} $\\x$ &amp;'


class Page(html.parser.HTMLParser):
    """The text of a page, its elements, and the rows of each of its tables by their `id`."""

    def __init__(self, path):
        super().__init__()
        self.parts = []
        self.elements = []
        self.tables = {}
        self.row = None
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join("".join(self.parts).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "table":
            self.table = self.tables[dict(attrs)["id"]] = []
        elif tag == "tr":
            self.row = []
        elif tag in ("td", "th"):
            self.row.append("")

    def handle_endtag(self, tag):
        if tag == "tr":
            self.table.append([" ".join(cell.split()) for cell in self.row])
            self.row = None

    def handle_data(self, data):
        self.parts.append(data)
        if self.row:
            self.row[-1] += data


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run():
    return certify_incomes()


def page_of(run, **options):
    sj.auditor_page(run, "page.html", **options)
    return Page("page.html")


def with_settings(run, **changes):
    return dataclasses.replace(run, settings={**run.settings, **changes})


def assert_just_below(text, exact):
    """Three significant digits lose less than 1%."""
    assert 0.99 * exact - 1e-4 < float(text.lstrip("±").replace(",", "")) <= exact


def test_the_figures_of_a_table(run):
    people = ["Ada", "Ben", "Cy", "Di", "Ed", "Flo", "Gus", "Hal"]
    page = page_of(with_settings(run, classes=["low", "high"]), names=people)
    scores = exact_score(run.count, 1000, 0.001)
    earned = np.where(run.correct, scores, -1)

    for radius, count, share, _ in page.tables["accuracy"][1:]:
        assert int(count) == np.sum(earned >= float(radius))
        assert share == f"{12.5 * int(count)}%"
    _, low, high, _ = page.tables["classes"]
    assert low[:4] == ["low", "4", "75.0%", "0"] and high[:4] == ["high", "4", "75.0%", "1"]
    assert_just_below(high[4], earned[:3].sum() / 4)

    # Ed is 1,500 from the boundary, and Cy 2,000.
    _, weakest, allowances, second, *_ = page.tables["weakest"]
    assert weakest[:2] == ["Ed", "low"] and second[0] == "Cy"
    assert_just_below(weakest[2], scores[4])
    alone, at_once = re.findall(re.escape(INCOME) + r" (±[\d,]+),", allowances[0])
    assert_just_below(alone, 5000 * scores[4])
    assert_just_below(at_once, 5000 * scores[4] / math.sqrt(2))
    assert_just_below(page.tables["columns"][1][2], 5000 * np.sort(earned[run.correct])[2])
    assert page.tables["abstentions"][1:] == [["Di", "high"]]
    assert page.tables["mistakes"][1][:3] == ["Hal", "low", "high"]

    for fact in "at most 0.1%", "1,000 for each input", run.settings["weights"], "are: married.":
        assert fact in page.text
    assert "than that radius, and that spares the columns without noise." in page.text
    for other in "unfinished", "promise", "context", "stopped", "same noise", "batch":
        assert other not in page.text


def test_users_text_stays_text(run):
    hostile = with_settings(run, classes=[HOSTILE, "b"], columns=[HOSTILE, "b", HOSTILE + "c"])
    plain = page_of(run, names=["a"] * 8)
    page = page_of(dataclasses.replace(hostile, name=HOSTILE), names=[HOSTILE + "\udc80"] * 8)
    assert page.elements == plain.elements
    assert page.tables["weakest"][1][:2] == [HOSTILE + "?", HOSTILE]
    assert page.tables["columns"][1][0] == HOSTILE
    addresses = [own[key] for _, own in page.elements for key in own if key.startswith("src")]
    assert len(addresses) == 2 and all(address.startswith("data:image/") for address in addresses)
    assert not {"script", "link", "a", "svg"} & {tag for tag, _ in page.elements}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"calls_out": True}, "This model runs code that smoothjax cannot inspect"),
        ({"calls_out": None}, "does not say whether the model runs code"),
        ({"share_noise": True}, "All inputs got the same noise"),
        ({"context": "0123"}, "Any change to the context"),
        ({"precision": "int8"}, "The model computed in int8"),
        ({"num_inputs": 20}, "unfinished. It has reached the first 8 of its 20 inputs"),
        ({"num_inputs": 16, "shard": [1, 2]}, "one shard of a run"),
        ({"shape": None, "columns": None}, "all at once is not known"),
        ({"stop": {"kind": "StopWithin", "tolerance": 0.1}}, "Sampling stopped early wherever"),
    ],
)
def test_each_assumption_is_stated(run, changes, said):
    assert said in page_of(with_settings(run, **changes)).text


def test_a_promise_is_stated():
    def in_numpy(x):
        return np.stack([50_000 - x[:, 0], x[:, 0] - 50_000], -1)

    run = certify_incomes(model=sj.from_function(in_numpy, independent_rows=True))
    assert "rest on a promise that was not checked" in page_of(run).text


def test_a_selection_is_not_passed_off_as_the_whole(run):
    text = page_of(run.select([0, 1])).text
    assert "only a part of the run" in text and "unfinished" not in text
    # The false certificates of the whole run may all have been picked.
    assert f"{len(run)} inputs, the expected number of false ones is at most 0.008." in text


def test_a_secret_key_stays_secret():
    text = page_of(certify_incomes(key=jax.random.key(123_456_789))).text
    assert "Not recorded" in text and "no secret" not in text and "123456789" not in text


def test_what_a_stopped_run_did_not_measure_is_left_out():
    page = page_of(certify_incomes(stop=sj.StopAtRadii([0.05])))
    assert [row[0] for row in page.tables["accuracy"][1:]] == ["0", "1"]
    assert "Average" not in page.text and "need not mean" in page.text


@pytest.mark.parametrize(
    ("noise", "said", "unsaid"),
    [
        (sj.Laplace(0.5), "That is the l1 norm", "square"),
        (sj.Ablation(0.2), "number of features that are replaced", "allowance in"),
        (sj.QuantizedGaussian(0.25), "one of 256 evenly spaced", "rounding errors"),
    ],
)
def test_other_noise(noise, said, unsaid):
    x = jnp.array([[0.0, 1], [1, 0]])
    run = sj.certify_dataset(KEY, lambda x: x, x, [1, 0], noise, num_samples=200, progress=False)
    text = page_of(run).text
    assert said in text and unsaid not in text


@pytest.mark.filterwarnings("ignore:.*holds only")
@pytest.mark.parametrize("log", sorted(FILES.glob("run-*.tsv")), ids=lambda log: log.name)
def test_stored_logs(log):
    run = sj.read_run(log)
    page = page_of(run)
    assert run.settings["weights"] in page.text
    assert ("unfinished" in page.text) == (len(run) < run.settings["num_inputs"])
    assert ("one square of that side" in page.text) == ("patch" in log.name)
    assert ("alpha" in page.text) == ("patch" not in log.name)
    assert ("most likely classes" in page.text) == ("top-k" in log.name)
    assert ("did not check the votes" in page.text) == (run.settings["format_version"] < 3)


def test_a_log_without_settings_claims_no_chance_of_error():
    page = page_of(make([0.4999, 1, 2]))
    assert "no settings" in page.text and "at most" not in page.text
    assert page.tables["weakest"][1] == ["input 0", "0", "0.499"]
    assert ["0.5", "2", "66.6%"] in [row[:3] for row in page.tables["accuracy"]]

    shutil.copy(FILES / "run-v2-stopped.tsv", "bare.tsv")
    page = page_of(sj.read_run("bare.tsv"))
    assert "no accuracy and no average" in page.text and "accuracy" not in page.tables


def test_a_run_without_a_correct_answer():
    assert "No input is correct" in page_of(make([0, 0], prediction=np.array([-1, -1]))).text


def test_bad_arguments_write_nothing(run):
    with pytest.raises(TypeError, match="certifies no input"):
        sj.auditor_page(sj.read_run(FILES / "estimate-v1.tsv"), "page.html")
    with pytest.raises(ValueError, match=r"must end in \.html"):
        sj.auditor_page(run, "run.tsv")
    with pytest.raises(ValueError, match="none for input 2"):
        sj.auditor_page(run, "page.html", names=["a", "b"])
    with pytest.raises(TypeError, match="list or a dict"):
        sj.auditor_page(run, "page.html", names="abcdefgh")
    assert not list(Path().iterdir())


def test_paths_do_not_give_their_folder_away(run, tmp_path):
    paths = [tmp_path / str(label) / f"{index}.png" for index, label in enumerate(LABELS)]
    assert page_of(run, names=paths).tables["weakest"][1][0] == "0/4.png"


def test_the_command_names_rows_only_from_the_data_that_were_certified(capsys):
    table = TABLE.assign(label=LABELS, id=[f"=p{number}" for number in range(8)])
    table.to_csv("people.csv", index=False)
    table[::-1].to_csv("reversed.csv", index=False)
    certify = "certify --model tests.reports.incomes:make --sigma 5000,0.05,0 --num-samples 1000"
    main(f"{certify} --data people.csv --ignore id --every 2 --quiet --out run.tsv".split())
    lines = Path("run.tsv").read_text().splitlines(keepends=True)
    Path("run.tsv").write_text("".join(lines[:-1]))  # Inputs 0, 2 and 4 are left.

    audit = "audit run.tsv --out page.html"
    for options, name in [
        ("", "input 4"),
        ("--data people.csv --ignore id", "line 6"),
        ("--data people.csv --ignore id --name-column id", "=p4"),
    ]:
        main(f"{audit} {options}".split())
        assert Page("page.html").tables["weakest"][1][0] == name
    assert "first 3 of its 4 inputs" in Page("page.html").text
    with pytest.raises(SystemExit):
        main(f"{audit} --data reversed.csv --ignore id".split())
    assert "its names would be wrong" in capsys.readouterr().err


def test_the_command_names_images_by_their_files():
    for name, shade in {"dark/night": 0, "dark/dusk": 100, "light/day": 255}.items():
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(f"photos/{name}.png")

    def model(x):
        return jnp.stack([0.5 - x.mean((1, 2, 3)), x.mean((1, 2, 3)) - 0.5], -1)

    folder = sj.datasets.image_folder("photos")
    options = {"num_samples": 200, "progress": False, "path": "run.tsv"}
    sj.certify_dataset(KEY, model, *folder, sj.Gaussian(0.5), **options)
    main(["audit", "run.tsv", "--out", "page.html", "--data", "photos"])
    page = Page("page.html")
    assert page.tables["weakest"][1][:2] == ["dark/dusk.png", "dark"]
    assert "columns" not in page.tables
    (move,) = re.findall(r"at once by less than ([\d.]+) each", page.text)
    assert_just_below(move, np.median(sj.read_run("run.tsv").radius) / 4)  # The root of 16 pixels.
    assert "tells no model from another" in page.text  # This one has no weights.


@pytest.mark.slow
@needs_chromium
def test_it_fits_a_phone_and_asks_for_nothing(run):
    from playwright.sync_api import sync_playwright

    long = "W" * 200
    named = with_settings(run, classes=[long, HOSTILE], columns=[long, HOSTILE, long + "s"])
    sj.auditor_page(named, "page.html", names=[long] * 8, title=long)
    address = Path("page.html").absolute().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        tab = browser.new_page(viewport={"width": 360, "height": 700})
        requests = []
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(address)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        assert tab.evaluate("document.querySelector('img').naturalWidth") > 0
    assert [url for url in requests if not url.startswith("data:")] == [address]
