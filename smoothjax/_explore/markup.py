"""Pieces of HTML, in which users' text stays text and all colours come from the page."""

import html
from collections.abc import Iterable

from smoothjax._explore.canvas import BLUE, RED, Drawing

STYLE = f"""<style>
.smoothjax-wide {{grid-column: 1 / -1}}
.smoothjax-wide > div {{min-width: 0}}
.smoothjax-left {{grid-column: 1}}
.smoothjax-right {{grid-column: 2}}
.smoothjax-text {{line-height: 1.45; margin: 2px 0}}
.smoothjax-note {{opacity: 0.75; font-size: 0.92em}}
.smoothjax-picture svg {{width: 100%; max-width: 480px; height: auto; display: block}}
.smoothjax-scroll {{max-height: 340px; overflow: auto; margin: 4px 0}}
table.smoothjax-columns {{
  width: 100%; margin: 0; border-collapse: collapse; table-layout: auto; line-height: 1.3;
  font-variant-numeric: tabular-nums
}}
table.smoothjax-columns :is(th, td) {{padding: 2px 6px; text-align: right; white-space: nowrap}}
table.smoothjax-columns :is(th, td):first-child {{text-align: left; white-space: normal}}
table.smoothjax-columns th {{
  position: sticky; top: 0; z-index: 1; background: var(--jp-layout-color0, Canvas);
  vertical-align: bottom
}}
table.smoothjax-columns td {{border-top: 1px solid #8883}}
.smoothjax-strip {{
  position: relative; display: inline-block; width: 150px; height: 12px; vertical-align: middle
}}
.smoothjax-strip span {{position: absolute; top: 0; height: 12px}}
.smoothjax-strip .range {{top: 5px; height: 2px; background: #8888}}
.smoothjax-strip .allowed {{background: {BLUE}; opacity: 0.55}}
.smoothjax-strip :is(.value, .attacked) {{width: 2px; margin-left: -1px; background: currentColor}}
.smoothjax-strip .attacked {{background: {RED}}}
.smoothjax-strip.effect {{width: 70px}}
.smoothjax-strip.effect span {{background: #888}}
</style>"""


def paragraph(lines: Iterable[str], *, first_is_bold: bool = False) -> str:
    escaped = [html.escape(line) for line in lines]
    if first_is_bold:
        escaped[0] = f"<b>{escaped[0]}</b>"
    return f'<div class="smoothjax-text">{"<br>".join(escaped)}</div>'


def small_print(text: str) -> str:
    return f'<div class="smoothjax-text smoothjax-note">{html.escape(text)}</div>'


def inline_picture(drawing: Drawing) -> str:
    title = html.escape(drawing.title)
    return f'<div class="smoothjax-picture" role="img" aria-label="{title}">{drawing.svg()}</div>'
