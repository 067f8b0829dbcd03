"""Random tables, files of labels and logs, saved as pandas, R, NumPy and spreadsheets save them.

The oracle is the frame that was written. Each file gives its values or an error, and after the
user has answered what the error asks, it gives its values.
"""

import collections
import csv
import io

import numpy as np
import pandas as pd
import pytest

import smoothjax as sj
from smoothjax.datasets import image_folder, read_table
from tests.datasets.helpers import put

pytestmark = pytest.mark.filterwarnings("ignore:.*left out as a heading")

Saved = collections.namedtuple("Saved", "text has_header has_index decimal")
HEADINGS = ["Birds", "Birds of the coast", "Birds, by kind", "Counted in 2024"]
# Some are called as the column of labels might be, and one has a space.
CLASSES = [["ant", "owl"], ["other", "target"], ["label", "sea lion", "tern"]]
NUM_FILES = 250


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def by_pandas(rng, frame, has_header):
    separator, decimal = pick(rng, [",.", ";,", ";.", "\t.", "\t,", "|.", " ."])
    has_index = pick(rng, [True, False])
    quoting = pick(rng, [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    if separator == " " and has_index:
        quoting = csv.QUOTE_ALL  # The index's empty title would otherwise leave no trace.
    text = frame.to_csv(
        sep=separator, decimal=decimal, header=has_header, index=has_index, quoting=quoting
    )
    return Saved(text, has_header, has_index, decimal)


def by_r(rng, frame, has_header):
    """`write.csv`, `write.csv2` and `write.table`. The last gives row names no title at all."""
    separator, decimal = pick(rng, [",.", ";,", " .", "\t."])
    has_index = pick(rng, [True, False])

    def written(cell):
        return f'"{cell}"' if isinstance(cell, str) else f"{cell:.15g}".replace(".", decimal)

    rows = [list(row) for row in frame.itertuples(index=False)]
    titles = list(map(str, frame.columns))
    if has_index:
        rows = [[str(name + 1), *row] for name, row in zip(frame.index, rows, strict=True)]
        titles = ["", *titles] if separator in ",;" else titles
    rows = [titles, *rows] if has_header else rows
    text = "".join(separator.join(map(written, row)) + "\n" for row in rows)
    return Saved(text, has_header, has_index, decimal)


def by_numpy(rng, frame, has_header):
    separator = pick(rng, ",\t" if " " in "".join(map(str, frame.to_numpy().ravel())) else ",\t ")
    numeric = [dtype.kind in "if" for dtype in frame.dtypes]
    formats = ["%.18e" if is_numeric else "%s" for is_numeric in numeric]
    header = separator.join(map(str, frame.columns)) if has_header else ""
    file = io.StringIO()
    np.savetxt(file, frame.to_numpy(object), formats, separator, header=header)
    return Saved(file.getvalue(), has_header, False, ".")


def by_spreadsheet(rng, frame, has_header):
    """Every line has the same number of cells, among them a heading and empty ones."""
    separator, decimal = pick(rng, [",.", ";,", "\t.", "\t,"])
    width = frame.shape[1] + rng.integers(3)
    rows = [[pick(rng, HEADINGS)], []] if rng.random() < 0.6 else []
    if has_header:
        rows.append(list(frame.columns))
    for row in frame.itertuples(index=False):
        rows.append([c if isinstance(c, str) else f"{c:.15g}".replace(".", decimal) for c in row])
    file = io.StringIO()
    padded = [row + [""] * (width - len(row)) for row in [*rows, []]]
    csv.writer(file, delimiter=separator).writerows(padded)
    return Saved(file.getvalue(), has_header, False, decimal)


def save(rng, frame, path, has_header):
    if rng.random() < 0.3:  # As after a split into training and test data.
        frame = frame.set_axis(rng.permutation(3 * len(frame))[: len(frame)])
    writer = pick(rng, [by_pandas, by_r, by_numpy, by_spreadsheet])
    saved = writer(rng, frame, has_header)
    if writer is not by_spreadsheet and rng.random() < 0.2:
        # Where spaces separate the cells, a bare heading could be a row, and is refused as one.
        has_marks = any(mark in saved.text for mark in ";|\t") or " " not in saved.text
        mark = pick(rng, ["", "# "]) if has_marks and writer is not by_numpy else "# "
        saved = saved._replace(text=f"{mark}{pick(rng, HEADINGS)}\n{saved.text}")
    path.write_bytes(saved.text.encode(pick(rng, ["utf-8", "utf-8-sig"])))
    return saved


def random_labels(rng, size):
    """The cells of a column, and the labels that they stand for."""
    if rng.random() < 0.5:
        labels = rng.integers(4, size=size)
        return labels, labels.tolist()
    names = rng.choice(pick(rng, CLASSES), size)
    return names.tolist(), np.unique(names, return_inverse=True)[1].tolist()


def random_feature(rng, size):
    small_integers = rng.integers(5, size=size)
    three_decimals = rng.integers(1000, 9000, size) / 1000  # They look like thousands.
    any_size = np.round(rng.normal(size=size) * 10.0 ** rng.integers(-2, 5), 5)
    return pick(rng, [small_integers, three_decimals, any_size])


def result_or_none(read, **options):
    try:
        return read(**options)
    except ValueError:
        return None


def check_table(rng, path):
    """Returns whether the table was read without a question."""
    size, width = rng.integers(2, 12), rng.integers(1, 5)
    titles = pick(rng, [["mass", "age", "span", "beak"], range(4), range(400, 440, 10)])[:width]
    frame = pd.DataFrame({title: random_feature(rng, size) for title in titles})
    features = frame.to_numpy(np.float32).tolist()
    cells, labels = random_labels(rng, size)
    place, title = pick(rng, [0, width]), pick(rng, ["label", "target", "kind"])
    if title in list(cells) and not isinstance(titles[0], str):
        title = "kind"  # Otherwise nothing at all would tell the header from a row.
    frame.insert(place, title, cells)
    saved = save(rng, frame, path, has_header=pick(rng, [True, False]))

    def read(**options):
        table = read_table(path, **options)
        return table.inputs.tolist(), table.labels.tolist()

    number = int(place + 1 + saved.has_index)
    attempts = [None, title, number] if saved.has_header else [None, "0", number]
    results = [result_or_none(read, label_column=attempt) for attempt in attempts]
    assert all(result in (None, (features, labels)) for result in results), saved.text

    numbers = [n + 1 + saved.has_index for n in range(width + 1) if n != place]
    answers = {
        "label_column": title if saved.has_header else number,
        "columns": list(map(str, titles)) if saved.has_header else numbers,
    }
    result = result_or_none(read, header=saved.has_header, decimal=saved.decimal, **answers)
    assert result == (features, labels), saved.text
    return any(results)


def check_label_file(rng, folder):
    """The images are numbered, so that an index or the labels could pass for their names."""
    cells, labels = random_labels(rng, 6)
    order = rng.permutation(6)
    files = pick(rng, [order, [f"{n}.png" for n in order], [f"images/{n}.png" for n in order]])
    frame = pd.DataFrame({"file": files, "label": np.array(cells)[order]})
    if rng.random() < 0.3:
        frame["row"] = range(6)
    frame = frame[rng.permutation(frame.columns)]
    saved = save(rng, frame, folder / "labels.csv", has_header=pick(rng, [True, False]))

    def read(**options):
        return image_folder(folder, label_file=folder / "labels.csv", **options).labels.tolist()

    label, file = (frame.columns.get_loc(name) + 1 + saved.has_index for name in ("label", "file"))
    results = [result_or_none(read, label_column=attempt) for attempt in (None, label)]
    assert all(result in (None, labels) for result in results), saved.text
    result = result_or_none(read, label_column=label, file_column=file, header=saved.has_header)
    assert result == labels, saved.text
    return any(results)


def check_log(rng, path):
    size = rng.integers(1, 9)
    predict = rng.integers(-1, 3, size)
    radius = np.where(predict < 0, 0, np.round(rng.uniform(0, 2, size), 5))
    columns = {"idx": 20 * np.arange(size), "label": rng.integers(3, size=size)}
    frame = pd.DataFrame(columns | {"predict": predict, "radius": radius})
    saved = save(rng, frame[rng.permutation(frame.columns)], path, has_header=True)

    run = result_or_none(sj.read_run, path=path)
    if run is not None:
        found = np.column_stack([run.index, run.label, run.prediction, run.radius])
        np.testing.assert_allclose(found, frame, rtol=1e-14, err_msg=saved.text)
    return run is not None


def test_tables(tmp_path):
    rng = np.random.default_rng(0)
    opened = [check_table(rng, tmp_path / "a.csv") for _ in range(NUM_FILES)]
    assert np.mean(opened) > 0.7  # Refusing every file would be sound too.


def test_files_of_labels(tmp_path):
    for number in range(6):
        put(tmp_path / f"{number}.png")
    rng = np.random.default_rng(0)
    assert np.mean([check_label_file(rng, tmp_path) for _ in range(NUM_FILES // 2)]) > 0.7


def test_logs(tmp_path):
    rng = np.random.default_rng(0)
    assert np.mean([check_log(rng, tmp_path / "a.tsv") for _ in range(NUM_FILES // 4)]) > 0.9
