"""Typesets the site's formulas while it is built.

The extension `arithmatex` finds the LaTeX between dollar signs and wraps it in a tag. This hook
replaces that tag with MathML, which browsers draw themselves. So the site loads no script or font
from elsewhere, and a mistake in a formula stops the build.
"""

import html
import re

from math_core import LatexError, LatexToMathML
from mkdocs.exceptions import PluginError
from mkdocs.structure.pages import Page

_INLINE = re.compile(r'<span class="arithmatex">\\\((.*?)\\\)</span>', re.DOTALL)
_DISPLAYED = re.compile(r'<div class="arithmatex">\\\[(.*?)\\\]</div>', re.DOTALL)
_CONVERTER = LatexToMathML()


def on_page_content(content: str, *, page: Page, **_: object) -> str:
    try:
        content = _INLINE.sub(_inline, content)
        return _DISPLAYED.sub(_displayed, content)
    except LatexError as error:
        raise PluginError(f"A formula in {page.file.src_uri} is not valid:\n{error}") from error


def _inline(found: re.Match[str]) -> str:
    return _CONVERTER.convert_with_local_state(html.unescape(found[1]), displaystyle=False)


def _displayed(found: re.Match[str]) -> str:
    formula = _CONVERTER.convert_with_local_state(html.unescape(found[1]), displaystyle=True)
    return f'<div class="formula">{formula}</div>'
