"""Shows the notebooks on the site, with the outputs that are stored in them. It runs no code.

Each notebook becomes a page of Markdown, so it gets the theme, the search, the mathematics and the
check of links like any other. `notebooks/x.ipynb` is the page `notebooks/x.md`, and the notebook
itself lies beside it for download.

Links are written as they work in the repository, where `notebooks` is beside `docs`. On the site it
is inside, so links between the two are rewritten.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from nbformat import NotebookNode

_NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
_WIDGET = "application/vnd.jupyter.widget-view+json"


def on_files(files: Files, *, config: MkDocsConfig) -> Files:
    for path in sorted(_NOTEBOOKS.glob("*.ipynb")):
        page = f"notebooks/{path.stem}.md"
        files.append(File.generated(config, page, content=_as_markdown(path)))
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Points a page's links to notebooks at their pages."""
    return re.sub(r"\.\./(notebooks/[\w-]+)\.ipynb", r"\1.md", markdown)


def _as_markdown(path: Path) -> str:
    introduction, *rest = _blocks(nbformat.read(path, as_version=4))
    download = f"This page shows a notebook. To run it, [download it]({path.name}){{download}}."
    return "\n\n".join([introduction, download, *rest])


def _blocks(notebook: NotebookNode) -> Iterator[str]:
    # Text that a cell printed in several pieces becomes one output.
    notebook, _ = CoalesceStreamsPreprocessor().preprocess(notebook, {})
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            yield _with_links_of_site(cell.source)
        else:
            yield f"```python\n{cell.source}\n```"
            yield from map(_output, cell.outputs)


def _with_links_of_site(prose: str) -> str:
    prose = prose.replace("](../docs/", "](../")
    return re.sub(r"\]\(([\w-]+)\.ipynb", r"](\1.md", prose)


def _output(output: NotebookNode) -> str:
    """The richest form of an output that needs no kernel."""
    if output.output_type == "stream":
        return _printed(output.text)
    if "image/png" in output.data:
        return _picture(output)
    if _WIDGET in output.data:
        return "*In a running notebook, a widget appears here.*"
    return _printed(output.data["text/plain"])


def _picture(output: NotebookNode) -> str:
    address = "data:image/png;base64," + output.data["image/png"].strip()
    # A picture for sharp screens has more pixels than it should take up, and so states its width.
    width = output.metadata.get("image/png", {}).get("width")
    size = f' width="{width}"' if width else ""
    return f'<p><img src="{address}"{size} alt="What the code above draws"></p>'


def _printed(text: str) -> str:
    return f"```text\n{text.rstrip()}\n```"
