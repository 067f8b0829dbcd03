"""Models with known boundaries, and ways to read what an explorer shows."""

import html
import re

import jax
import numpy as np
import pandas as pd

from tests.helpers import threshold

# Under `threshold`, the true radius of each is the size of its first feature.
POINTS = np.array([[1.0, 0], [-0.3, 1], [0, 0], [-1.0, -1], [0.6, 0.5], [0.8, -0.5]], np.float32)


def plain(markup):
    return html.unescape(re.sub(r"<[^>]*>", " ", markup))


def parts(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from parts(child)


def markup_of(explorer):
    """All the HTML that it shows, once its work has ended."""
    explorer.wait()
    shown = [part.value for part in parts(explorer) if type(part).__name__ == "HTML"]
    return "".join(markup for markup in shown if not markup.startswith("<style>"))


def text_of(explorer):
    """Its sentences and its table, without the pictures."""
    return " ".join(plain(re.sub(r"<svg.*?</svg>", "", markup_of(explorer), flags=re.S)).split())


def table_of(explorer):
    """The cells of each column's row, by its title and in the order shown."""
    rows = [re.findall(r"<td>(.*?)</td>", row) for row in markup_of(explorer).split("<tr>")]
    cells = [[plain(cell).strip() for cell in row] for row in rows if row]
    return {title: rest for title, *rest in cells}


def behind_callback(function):
    """A model of two classes that JAX cannot differentiate. `function` gives the class."""

    def model(x):
        shape = jax.ShapeDtypeStruct((len(x), 2), x.dtype)
        return jax.pure_callback(lambda x: np.eye(2, dtype="f")[1 * function(x)], shape, x)

    return model


def loans(size=200):
    """A table of 15 columns in very different units."""
    random = np.random.default_rng(0)
    table = {f"other {number}": random.normal(0, 1, size) for number in range(11)}
    table["<i>$rate$"] = random.normal(0.05, 0.01, size)
    table["age"] = random.normal(40, 10, size)
    table["income"] = random.normal(50_000, 20_000, size)
    table["region"] = random.integers(0, 3, size)
    frame = pd.DataFrame(table).astype("float32")
    frame.loc[0, ["<i>$rate$", "age", "income"]] = [0.05, 40, 60_000]
    return frame


def lender(x):
    """Per spread, income counts 3, age 2 and the rate 1. Per unit, the order is the reverse."""
    rate = (x[:, 11] - 0.05) / 0.01
    age = (x[:, 12] - 40) / 10
    income = (x[:, 13] - 50_000) / 20_000
    return threshold(3 * income + 2 * age - rate)


LOAN_SIGMAS = [0.5] * 11 + [0.005, 5, 10_000, 0]  # Half of each spread, and none for the region.
