"""The examples of the README and the manual, run in the order that a reader meets them.

Every `python`, `pycon` and `sh` block of a page runs, in one empty folder and one namespace. A
`pycon` block is a doctest, so its output is checked too. A block that cannot run in CI says why on
the line before it, as in `<!-- needs: a GPU -->`.
"""

import contextlib
import doctest
import glob
import re
import shlex
import sys
import textwrap
import types
from typing import NamedTuple

import jax
import pytest

from smoothjax._cli import main
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"(?:<!-- needs: (?P<needs>[^\n]+?) -->\s*)?"
    r"^(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^(?P=indent)```",
    re.MULTILINE | re.DOTALL,
)
# `.ci/run` installs, tests and builds the site itself, and the demo has a test of its own.
RUN_ELSEWHERE = ("pip install ", "pytest", "mkdocs ", "bash .ci/run", "smoothjax demo")
RUNNABLE = ("python", "pycon", "sh")
LOOKS_LIKE_CODE = re.compile(
    r"^\s*(\$ |>>> |smoothjax [a-z]|python |pip |import |from \S+ import )|\b(sj|jax)\.[\w.]+\(",
    re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    code: str
    needs: str | None


def blocks(text):
    return [
        Block(match["language"], textwrap.dedent(match["code"]), match["needs"])
        for match in BLOCK.finditer(text)
    ]


def examples(page):
    """The blocks of the page that must run."""
    unmarked = [block for block in blocks(page.read_text()) if not block.needs]
    return [block for block in unmarked if block.language in RUNNABLE]


def code_of(page):
    return "\n".join(block.code for block in examples(page))


def name_of(page):
    return str(page.relative_to(ROOT))


def pages_with_examples():
    for page in filter(examples, PAGES):
        downloads = "pretrained_resnet(" in code_of(page)
        yield pytest.param(page, id=name_of(page), marks=[pytest.mark.hub] if downloads else [])


def run_commands(code):
    """Runs `smoothjax` commands in this process, which saves starting JAX for each of them."""
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if not words or line.startswith(RUN_ELSEWHERE):
            continue
        assert words[0] == "smoothjax", f"Say what `{line}` needs, since only `smoothjax` is run."
        with contextlib.ExitStack() as stack:
            if words[-2:-1] == [">"]:
                output = stack.enter_context(open(words[-1], "w"))
                stack.enter_context(contextlib.redirect_stdout(output))
                words = words[:-2]
            main([path for word in words[1:] for path in sorted(glob.glob(word)) or [word]])


def run_doctest(code, namespace, name):
    test = doctest.DocTestParser().get_doctest(code, {}, name, name, 0)
    test.globs = namespace  # The parser would have made a copy.
    assert doctest.DocTestRunner(verbose=False).run(test, clear_globs=False).failed == 0


@pytest.mark.parametrize("page", list(pages_with_examples()))
@pytest.mark.manual
@pytest.mark.optimised
def test_the_code_runs(page, tmp_path, monkeypatch, doctest_namespace):
    """The pages hold their own assertions."""
    if "import torch" in code_of(page):
        pytest.importorskip("torch")
    module = types.ModuleType("page")
    if page.parent.name == "reference":  # Its first page says what all its examples import.
        vars(module).update(doctest_namespace)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)  # See `test_two_processes`.
    monkeypatch.setitem(sys.modules, "page", module)
    for block in examples(page):
        if block.language == "python":
            exec(compile(block.code, page.name, "exec"), vars(module))
        elif block.language == "pycon":
            run_doctest(block.code, vars(module), page.name)
        else:
            run_commands(block.code)


def hidden_code(text):
    """The blocks with code that neither run nor say why not."""
    skipped = [block for block in blocks(text) if block.language not in RUNNABLE]
    return [block for block in skipped if not block.needs and LOOKS_LIKE_CODE.search(block.code)]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_example_escapes_the_test(page):
    assert hidden_code(page.read_text()) == [], "Use `python` or `sh`, and say what it needs."


@pytest.mark.parametrize("language", ["text", "py", "bash", ""])
@pytest.mark.parametrize("code", ["smoothjax report a.tsv", "x = sj.Gaussian(1)", "import jax"])
def test_hidden_code_is_found(language, code):
    block = f"```{language}\n{code}\n```"
    assert hidden_code(block)
    assert not hidden_code(f"<!-- needs: a GPU -->\n{block}")


def test_a_mark_holds_for_the_next_block_only():
    text = (
        "<!-- needs: a GPU -->\n```sh\nfirst\n```\n\n- Item\n\n    ```python\n    second\n    ```"
    )
    assert blocks(text) == [Block("sh", "first\n", "a GPU"), Block("python", "second\n", None)]
