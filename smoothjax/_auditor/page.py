"""Writing the auditor's page.

The page has no script and refers to no other file. Jinja escapes every value. The curve is an SVG
image inside an `img` element, where nothing can run, and no name of the user's is drawn in it.
"""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from smoothjax._auditor.contents import Contents
from smoothjax._auditor.terms import Terms
from smoothjax._estimates.result import Estimate
from smoothjax._files.atomic import PathLike, write_atomically
from smoothjax._runs.run import Run
from smoothjax._runs.units import Unit, scale_word
from smoothjax._validation import check_count, import_extra
from smoothjax._version import __version__
from smoothjax.plot._curves import draw_accuracy

# In inches. A phone gets a figure of its own, since the wide one's text would shrink too far.
_WIDE = (7.0, 3.4)
_NARROW = (3.6, 3.0)


def auditor_page(
    run: Run,
    path: PathLike,
    *,
    names: Iterable[object] | Mapping[int, object] | None = None,
    title: str | None = None,
    num_listed: int = 10,
) -> None:
    """Writes a report on a run as one HTML file, for a reader who has never heard of smoothing.

    It states the guarantee and its limits in plain words, the settings and the model's fingerprint.
    Then come the certified accuracy, the figures of each class, and the weakest inputs, for a table
    with each column's allowance. It says if the run is unfinished. It holds no values of any input,
    needs no network, and can be printed. The curve needs the `examples` extra.

    Args:
        run: The result of `certify_dataset` or `read_run`. An `Estimate` is refused.
        path: A file that ends in `.html`. An earlier page of that name is replaced.
        names: A name for each input of the whole data set, such as the `paths` of `image_folder`
            or a column of IDs. A dict may map data set indices to names instead. By default, inputs
            are called by their index.
        title: The heading. By default, it names the run.
        num_listed: The most inputs in each list: the weakest, the abstentions and the mistakes.

    Examples:
        >>> import tempfile
        >>> x, model = jnp.array([[2.0], [-0.5]]), lambda x: jnp.hstack([x, -x])
        >>> key, noise = jax.random.key(0), sj.Gaussian(1.0)
        >>> run = sj.certify_dataset(key, model, x, [0, 1], noise, progress=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sj.auditor_page(run, f"{folder}/page.html", names=["Ada", "Ben"])
    """
    check_page(run, path)
    contents = Contents(run, _namer(run, names), check_count("num_listed", num_listed))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run .* is only shard")  # The page says so itself.
        text = _render(contents, title, has_names=names is not None)
    # The name of a file may hold bytes that are no text.
    write_atomically(path, text.encode(errors="replace"))


def check_page(run: object, path: PathLike) -> None:
    """Requires certificates, and a path at which no log or checkpoint would be replaced."""
    if isinstance(run, Estimate):
        raise TypeError(
            f"{run.name!r} is an estimate, which certifies no input. An auditor's page needs a run "
            "of `certify_dataset` or `smoothjax certify`."
        )
    if not isinstance(run, Run):
        raise TypeError(
            "`run` must be the result of `certify_dataset` or `read_run`, not a "
            f"{type(run).__name__}."
        )
    if not len(run):
        raise ValueError(f"{run.name!r} has no rows, so there is nothing to report.")
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The name of the page must end in .html, unlike {path}.")


def _namer(run: Run, names: Any) -> Callable[[int], str]:
    if names is None:
        return "input {}".format
    if isinstance(names, str | bytes | os.PathLike | set) or not isinstance(names, Iterable):
        raise TypeError(f"`names` must be a list or a dict of names, not a {type(names).__name__}.")
    by_index = dict(names) if isinstance(names, Mapping) else dict(enumerate(names))
    missing = [index for index in run.index.tolist() if index not in by_index]
    if missing:
        raise ValueError(
            f"`names` has none for input {missing[0]}. It must name the whole data set, in its "
            "order, even if only a part was certified."
        )
    if not all(isinstance(name, os.PathLike) for name in by_index.values()):
        return lambda index: str(by_index[index])
    # Where the files are kept is nothing to an auditor, and may give a user's name away.
    folder = os.path.commonpath([Path(name).absolute().parent for name in by_index.values()])
    return lambda index: Path(by_index[index]).absolute().relative_to(folder).as_posix()


def _render(contents: Contents, title: str | None, *, has_names: bool) -> str:
    import jinja2  # Nothing else needs it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = "{:,}".format
    run = contents.run
    return environment.get_template("page.html").render(
        title=title or f"Certified robustness: {run.name}",
        run=run,
        is_selection=run._is_selection,
        has_names=has_names,
        contents=contents,
        terms=Terms.of(run),
        sigma="sigma" if run.noise is None else scale_word(run.noise),
        curves=_curves(run, contents.unit) if contents.accuracies else None,
        version=__version__,
    )


def _curves(run: Run, unit: Unit) -> dict[str, str]:
    return {"wide": _curve(run, unit, _WIDE), "narrow": _curve(run, unit, _NARROW)}


def _curve(run: Run, unit: Unit, size: tuple[float, float]) -> str:
    """The certified accuracy, as the address of an image that holds its own data."""
    figures = import_extra("matplotlib.figure", "examples")
    styles = import_extra("matplotlib.style", "examples")
    tickers = import_extra("matplotlib.ticker", "examples")

    def new_figure(**options: Any) -> Any:
        return figures.Figure(**options | {"figsize": size})

    picture = io.BytesIO()
    # The user's own style may be dark. With a fixed salt and no date, a run always gives one page.
    with styles.context(["default", {"svg.hashsalt": "smoothjax"}]):
        axes = draw_accuracy(
            {"this run": run}, new_figure, envelope=False, group=False, ceiling=None, unit=unit
        )
        axes.yaxis.set_major_formatter(tickers.PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.figure.set_size_inches(size)  # The legend may have widened it.
        axes.get_legend().remove()  # The caption explains the lines.
        axes.figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
