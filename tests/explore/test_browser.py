"""The explorer in JupyterLab, in headless Chromium on 127.0.0.1.

Starting the server and its kernel takes long. So one test makes all the checks, each in its own
cell of one notebook. It leaves screenshots in both themes in the folder of `--basetemp`.
"""

import json
import re
import secrets
import socket
import time

import nbformat
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._display import format_radius
from tests.browsing import CHROMIUM, QUIET, needs_chromium
from tests.helpers import KEY, python, threshold

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

pytestmark = [pytest.mark.slow, needs_chromium]
PATIENCE = 240_000  # In milliseconds.

# `threshold` is wrong on about a quarter of these.
POINTS = np.random.default_rng(0).uniform(-1.5, 1.5, (3600, 2)).astype(np.float32)
POINTS[3456] = [0.5, 0.25]
LABELS = (POINTS[:, 0] > POINTS[:, 1] ** 3).astype(int)
CELLS = {
    "setup": """import time, jax, numpy as np, smoothjax as sj
from tests.explore.helpers import LOAN_SIGMAS, behind_callback, lender, loans
from tests.helpers import threshold
points, labels, run = np.load("points.npy"), np.load("labels.npy"), sj.read_run("run.tsv")
print("ready")""",
    "images": """saved = sj.models.pretrained("cifar10-1.0")
names = [f"<i>${n}$" for n in range(10)]
sj.explore(saved.model, np.load("images.npy"), saved.noise, classes=names, num_samples=100)""",
    "table": 'sj.explore(lender, loans(), sj.Gaussian(LOAN_SIGMAS), attack="shortest")',
    "plane": """noise = sj.Gaussian([0.5, 1.0])
sj.explore(threshold, points, noise, run=run, classes=["west", "east"], index=3456, alpha=0.002)""",
    "other run": "sj.explore(threshold, points[::-1], sj.Gaussian(0.5), run=run)",
    "fragile": """def fragile(x):
    if x[:, 1].mean() > 50:
        raise ValueError("no such region")
    time.sleep(0.5 if x[:, 1].mean() < -50 else 0)
    return x[:, 0] > 0
rows = np.float32([[1, 0, 0], [1, 100, 0], [1, -100, 0]])
sj.explore(behind_callback(fragile), rows, sj.Gaussian(0.5))""",
    "two": """bent = lambda x: threshold(x[:, 0] - x[:, 1] ** 3)
sj.explore(threshold, points, sj.Gaussian(0.5), labels=labels, compare=bent, index=3456)""",
}
CELLS_IN_ORDER = list(CELLS)


@pytest.fixture
def folder(tmp_path):
    """The notebook, with its data and its settings."""
    folder = tmp_path
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = list(map(nbformat.v4.new_code_cell, CELLS.values()))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "a.ipynb")
    settings = folder / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))

    ramp = np.broadcast_to(np.linspace(0, 1, 32)[:, None, None], (32, 32, 3))
    np.save(folder / "images.npy", np.float32([ramp, 1 - ramp * [1, 1, 0]]))
    np.save(folder / "points.npy", POINTS)
    np.save(folder / "labels.npy", LABELS)
    options = {"num_samples": 1000, "path": folder / "run.tsv", "progress": False}
    sj.certify_dataset(KEY, threshold, POINTS, LABELS, sj.Gaussian(0.5), **options)
    return folder


@pytest.fixture
def address(folder):
    """A JupyterLab of its own, which asks no other host for anything."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token = secrets.token_hex()
    server = python(
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        f"--IdentityProvider.token={token}",
        "--log-level=CRITICAL",
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        f"--LabApp.user_settings_dir={folder}",
        f"--LabApp.workspaces_dir={folder}",
        f"--NotebookNotary.data_dir={folder}",
        cwd=folder,
    )
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/a.ipynb?token={token}"
    finally:
        server.terminate()
        server.communicate(timeout=60)


@pytest.fixture
def page(address):
    expect.set_options(timeout=PATIENCE)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 2100})
        page.set_default_timeout(PATIENCE)
        page.goto(address)
        expect(page.get_by_text("| Idle")).to_be_visible()
        expect(run_cell(page, "setup")).to_contain_text("ready")
        yield page
        browser.close()


def command(page, name, **arguments):
    page.evaluate(
        "([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments]
    )


def output_of(page, name):
    cell = page.locator(".jp-Notebook .jp-Cell").nth(CELLS_IN_ORDER.index(name))
    cell.scroll_into_view_if_needed()
    return cell.locator(".jp-OutputArea").first


def run_cell(page, name):
    output = output_of(page, name)
    editor = page.locator(".jp-Cell").nth(CELLS_IN_ORDER.index(name)).locator(".cm-content")
    editor.press("Control+Enter")
    return output


def opened(page, name):
    """The explorer of a cell, which is run unless an earlier check has done so."""
    explorer = output_of(page, name).locator(".smoothjax-explorer")
    if not explorer.count():
        run_cell(page, name)
    expect(explorer).to_be_visible()
    return explorer


def type_in(control, value):
    box = control.locator("input[type=number]")
    box.fill(str(value))
    box.press("Enter")


def labelled(explorer, name):
    label = explorer.page.locator("label", has_text=re.compile(f"^{name}"))
    return explorer.locator(".widget-inline-hbox", has=label)


def dial(explorer, name):
    return labelled(explorer, name).locator("..")


def finished(explorer, text):
    expect(explorer).to_contain_text(text)
    expect(explorer.locator(".smoothjax-status")).to_have_text("")


def set_theme(page, theme):
    command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)


def test_the_explorer_in_jupyterlab(page, folder):
    check_images_have_the_figures_of_certify_at_typed_values(page, folder)
    check_a_table_has_all_its_columns_by_name_and_by_effect(page)
    check_a_plane_has_classes_a_boundary_an_arrow_and_the_ellipse(page)
    check_any_input_of_a_large_run_can_be_typed_stepped_to_or_filtered_for(page, folder)
    check_a_run_of_other_inputs_is_refused(page)
    check_a_model_that_fails_or_is_stopped_has_a_true_status(page)
    check_too_few_votes_are_told_from_a_changed_answer(page)
    check_the_slider_reaches_a_million_samples(page)
    check_the_pictures_follow_the_theme(page, folder)
    check_a_saved_notebook_shows_the_last_state_without_its_kernel(page, folder)


def check_images_have_the_figures_of_certify_at_typed_values(page, folder):
    explorer = opened(page, "images")
    type_in(labelled(explorer, "input"), 1)
    type_in(dial(explorer, "sigma"), 0.77)
    type_in(dial(explorer, "alpha"), 0.003)
    type_in(dial(explorer, "samples"), 123)
    model = sj.models.pretrained("cifar10-1.0").model
    options = {"num_samples": 123, "alpha": 0.003, "batch_size": 100}
    cert = sj.certify(KEY, model, np.load(folder / "images.npy")[1:], sj.Gaussian(0.77), **options)
    radius = format_radius(cert.radius[0])
    finished(explorer, f"Certified as <i>${cert.prediction[0]}$ to radius {radius}")
    expect(explorer).to_contain_text(f"{cert.count[0]} of 123 votes")
    type_in(dial(explorer, "attack"), 3)
    finished(explorer, "outside the certified region")
    for title in ("The attack", "Votes before and after the attack", "The radius and the attack"):
        expect(explorer.get_by_role("img", name=title, exact=True)).to_be_visible()


def check_a_table_has_all_its_columns_by_name_and_by_effect(page):
    explorer = opened(page, "table")
    titles = explorer.locator("td:first-child")
    expect(titles).to_have_count(15)
    assert titles.all_inner_texts()[:3] == ["income", "age", "<i>$rate$"]
    expect(explorer.locator("tbody tr").first).to_contain_text(re.compile(r"60,000± \d,\d{3}"))
    expect(explorer.locator("tbody tr").last).to_contain_text("may not change")
    # On one axis, the allowance of a rate of 0.05 would vanish beside that of an income.
    bands = explorer.locator("td .allowed")
    assert min(bands.nth(row).bounding_box()["width"] for row in range(3)) > 10
    expect(explorer).to_contain_text("The shortest attack found")


def check_a_plane_has_classes_a_boundary_an_arrow_and_the_ellipse(page):
    explorer = opened(page, "plane")
    whole = explorer.get_by_role("img", name="Classes of the smoothed classifier")
    for colour in ("#0072b2", "#d55e00"):
        assert whole.locator(f"use[style*='fill: {colour}']").count() > 100  # The points.
    boundaries = whole.locator("[id^=QuadContourSet] path[style*='stroke: currentColor']")
    expect(boundaries.first).to_be_attached()
    # Sigma is 0.5 across and 1 upwards, and both axes have one scale.
    region = whole.locator("#certified-region path").evaluate(
        "path => path.getBBox().height / path.getBBox().width"
    )
    assert region == pytest.approx(2, rel=0.05)
    near = explorer.get_by_role("img", name="Around the input")
    expect(near.locator("#gradient-arrow path")).to_have_count(2)  # A shaft and a head.


def check_any_input_of_a_large_run_can_be_typed_stepped_to_or_filtered_for(page, folder):
    explorer = opened(page, "plane")
    run = sj.read_run(folder / "run.tsv")
    index = labelled(explorer, "input").locator("input")
    type_in(labelled(explorer, "input"), 3599)
    expect(explorer).to_contain_text(f"with radius {format_radius(run.radius[3599])}")

    labelled(explorer, "class").locator("select").select_option("west")
    labelled(explorer, "outcome").locator("select").select_option("right")
    type_in(labelled(explorer, "radius"), 0.5)
    matches = np.flatnonzero(run.correct & (run.label == 0) & (run.radius >= 0.5))
    matches = matches[np.argsort(run.radius[matches], kind="stable")]
    expect(explorer).to_contain_text(f"1 of {len(matches):,}.")
    explorer.get_by_role("button", name="Next").click()
    expect(index).to_have_value(str(matches[1]))
    explorer.get_by_role("button", name="Previous").click()
    expect(index).to_have_value(str(matches[0]))
    finished(explorer, "Certified as west")


def check_a_run_of_other_inputs_is_refused(page):
    expect(run_cell(page, "other run")).to_contain_text("`run` is of other inputs than these")


def check_a_model_that_fails_or_is_stopped_has_a_true_status(page):
    explorer = opened(page, "fragile")
    status = explorer.locator(".smoothjax-status")
    type_in(labelled(explorer, "input"), 1)
    expect(status).to_have_text("Failed: ValueError: no such region")
    assert not re.search("Traceback|Sampling|Certified", output_of(page, "fragile").inner_text())

    type_in(labelled(explorer, "input"), 2)
    expect(status).to_have_text("Sampling…")
    explorer.get_by_role("button", name="Stop").click()
    expect(status).to_have_text("Stopped.")
    expect(explorer).not_to_contain_text("Sampling")
    assert "Traceback" not in page.locator(".jp-Notebook").inner_text().split("fragile(x)")[1]
    type_in(labelled(explorer, "input"), 0)
    finished(explorer, "Certified as class 1")


def check_too_few_votes_are_told_from_a_changed_answer(page):
    explorer = opened(page, "plane")
    type_in(labelled(explorer, "input"), 3456)
    type_in(dial(explorer, "samples"), 100)
    type_in(dial(explorer, "attack"), 0.99)
    finished(explorer, "inside the certified region, there are too few votes to tell")
    expect(explorer).to_contain_text("That is not a changed answer. The certificate still holds")
    type_in(dial(explorer, "attack"), 4)
    finished(explorer, "outside the certified region, the answer changes to west")


def check_the_slider_reaches_a_million_samples(page):
    explorer = opened(page, "two")
    dial(explorer, "samples").locator(".noUi-handle").press("End")
    finished(explorer, "of 1,000,000 votes")
    type_in(dial(explorer, "samples"), "2e4")
    explorer.get_by_label("find the shortest attack").check()
    finished(explorer, re.compile("First model.*20,000.*shortest.*Second model.*The shortest"))


def check_the_pictures_follow_the_theme(page, folder):
    explorers = {name: opened(page, name) for name in ("images", "table", "plane", "two")}
    for theme, is_light in [("Dark", False), ("Light", True)]:
        set_theme(page, theme)
        for name, explorer in explorers.items():
            explorer.screenshot(path=folder / f"{name}-{theme}.png")
            title = explorer.locator("svg [id^=text] g[style*=currentColor]").first
            fill = title.evaluate("text => getComputedStyle(text).fill")
            red = int(re.search(r"\d+", fill).group())
            assert (red < 128) == is_light


def check_a_saved_notebook_shows_the_last_state_without_its_kernel(page, folder):
    """It comes last, since it ends the kernel."""
    explorer = opened(page, "plane")
    type_in(labelled(explorer, "input"), 3456)
    type_in(dial(explorer, "samples"), 4321)
    finished(explorer, "of 4,321 votes")
    output = output_of(page, "plane")
    expect(output.locator(".smoothjax-still")).to_contain_text("of 4,321 votes")
    expect(output.locator(".smoothjax-still")).to_be_hidden()

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    expect(page.get_by_text("| Idle")).to_be_visible()
    output = output_of(page, "plane")
    expect(output).to_contain_text("model not found")  # JupyterLab has given up on the widget.
    expect(output.locator(".smoothjax-still img")).to_be_visible()
    shown = output.inner_text()
    assert "Input 3456" in shown
    assert "of 4,321 votes" in shown
    assert "model not found" not in shown
    for theme in ("Light", "Dark"):
        set_theme(page, theme)
        output_of(page, "table")
        page.screenshot(path=folder / f"reopened-{theme}.png")
