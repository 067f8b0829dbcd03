"""The code in the README and in the guides, run in the order that a reader meets it."""

import re
import shlex
import sys
import types

import jax
import pytest

from smoothjax._cli import main
from tests.helpers import ROOT

BLOCK = re.compile(r"^```(python|sh)\b.*?\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.hub] * ("pretrained_resnet(" in text))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if "```python" in (text := page.read_text())
]


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.manual
@pytest.mark.optimised
def test_the_code_runs(page, tmp_path, monkeypatch):
    """The pages hold their own assertions."""
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)  # See `test_two_processes`.
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), vars(module))
        else:
            for command in re.findall(r"^smoothjax ((?!demo).*)", code, re.MULTILINE):
                main(shlex.split(command, comments=True))
