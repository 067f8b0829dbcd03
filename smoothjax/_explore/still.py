"""The picture that a saved notebook keeps of the explorer.

A widget lives in its kernel. Once that is gone, JupyterLab shows an error in its place, even if the
same output also holds a picture. So the picture is an output of its own, the *still*, which is
replaced after each turn. Two rules of CSS show just one of the two: a widget that runs hides its
still, and the still hides a widget that does not run.
"""

import base64
import html
import secrets
from collections.abc import Sequence

from IPython.display import display, update_display

from smoothjax._explore.canvas import Drawing, in_two_columns
from smoothjax._explore.markup import STYLE, paragraph, small_print

LIVE_CLASS = "smoothjax-explorer"
_HIDES_DEAD_WIDGET = f"""<style>
.jp-OutputArea-child:has(+ .jp-OutputArea-child .smoothjax-still):not(:has(.{LIVE_CLASS})) {{
  display: none
}}
</style>"""
_HINT = "This is a picture of the explorer's last state. Run the cell to use it."


class Still:
    """One explorer's picture, in every output that has shown the explorer."""

    def __init__(self) -> None:
        self._name = f"smoothjax-still-{secrets.token_hex(8)}"
        self.is_displayed = False
        self.hiding_rule = f"<style>.{self._name} {{display: none}}</style>"

    def show(self, bundle: dict[str, str]) -> None:
        display(bundle, raw=True, display_id=self._name)
        self.is_displayed = True

    def replace(self, bundle: dict[str, str]) -> None:
        update_display(bundle, raw=True, display_id=self._name)

    def bundle(
        self, paragraphs: Sequence[Sequence[str]], drawings: Sequence[Drawing], tables: str
    ) -> dict[str, str]:
        """As HTML, and as a picture and as text for viewers that show no HTML."""
        text = " ".join(sentence for sentences in paragraphs for sentence in sentences)
        bundle = {"text/plain": text}
        body = "".join(paragraph(lines, first_is_bold=len(lines) > 1) for lines in paragraphs)
        body += tables
        if drawings:
            png = base64.b64encode(in_two_columns(drawings)).decode()
            bundle["image/png"] = png
            # Unlike an SVG, this survives in a notebook that is not trusted.
            titles = html.escape("; ".join(drawing.title for drawing in drawings))
            body += f'<img alt="{titles}" src="data:image/png;base64,{png}">'
        # Without the last two classes, a user's names between `$` signs would be typeset.
        classes = f"smoothjax-still {self._name} tex2jax_ignore mathjax_ignore"
        body += small_print(_HINT)
        bundle["text/html"] = f'{STYLE}{_HIDES_DEAD_WIDGET}<div class="{classes}">{body}</div>'
        return bundle
