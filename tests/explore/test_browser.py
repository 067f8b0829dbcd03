"""The explorer in JupyterLab, in headless Chromium on 127.0.0.1."""

import json
import secrets
import socket
import time

import nbformat
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._display import format_radius
from tests.browsing import CHROMIUM, QUIET, needs_chromium
from tests.helpers import KEY, python

pytestmark = [
    pytest.mark.slow,
    needs_chromium,
]
CELL = """import numpy as np, smoothjax as sj
saved = sj.models.pretrained("cifar10-1.0")
sj.explore(saved.model, np.load("x.npy"), saved.noise, classes=[f"<i>{n}" for n in range(10)])"""


@pytest.fixture
def address(tmp_path):
    """A JupyterLab of its own, which asks no other host for anything."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "a.ipynb")
    (settings := tmp_path / "@jupyterlab" / "apputils-extension").mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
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
        f"--LabApp.user_settings_dir={tmp_path}",
        f"--LabApp.workspaces_dir={tmp_path}",
        cwd=tmp_path,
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


def test_each_control_shows_what_certify_gives(address, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    saved, ramp = sj.models.pretrained("cifar10-1.0"), np.linspace(0, 1, 32)[:, None, None]
    x = np.float32([np.broadcast_to(image, (32, 32, 3)) for image in (ramp, 1 - ramp * [1, 1, 0])])
    np.save(tmp_path / "x.npy", x)
    expect.set_options(timeout=240_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": 1350, "height": 1050})
        page.set_default_timeout(240_000)
        page.goto(address)
        expect(page.get_by_text("| Idle")).to_be_visible()
        page.locator(".jp-Cell .cm-content").first.press("Control+Enter")
        output = page.locator(".jp-OutputArea-output").last

        def shows(row=1, sigma=1.0, **options):
            options = {"num_samples": 1000, "batch_size": 100} | options
            cert = sj.certify(KEY, saved.model, x[row][None], sj.Gaussian(sigma), **options)
            figures = f"<i>{cert.prediction[0]} to radius {format_radius(cert.radius[0])}"
            expect(output).to_contain_text(f"Certified as {figures}")
            expect(output).to_contain_text(f"{int(cert.count[0]):,} of {options['num_samples']:,}")

        def move(name, key):
            output.locator(".widget-slider", has_text=name).locator(".noUi-handle").press(key)

        shows(0)
        output.locator("select").select_option("1")
        shows()
        move("sigma", "ArrowLeft")
        shows(sigma=0.5**0.5)
        move("alpha", "ArrowRight")
        shows(sigma=0.5**0.5, alpha=0.01)
        move("samples", "End")
        expect(output).to_contain_text("Sampling")
        output.get_by_role("button", name="Stop").click()
        expect(output).to_contain_text("Stopped")
        move("samples", "Home")
        shows(sigma=0.5**0.5, alpha=0.01, num_samples=100)
        move("attack", "ArrowRight")
        expect(output).to_contain_text(", inside the radius, the answer holds")
        expect(output.locator("img:visible")).to_have_count(4)
        for theme in ("Light", "Dark"):
            command = "apputils:change-theme", {"theme": f"JupyterLab {theme}"}
            page.evaluate("([name, args]) => jupyterapp.commands.execute(name, args)", command)
            expect(page.locator("body")).to_have_attribute(
                "data-jp-theme-name", f"JupyterLab {theme}"
            )
            expect(page.locator("#jupyterlab-splash")).to_have_count(0)
            page.screenshot(path=tmp_path / f"{theme}.png")
        browser.close()
