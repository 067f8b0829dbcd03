"""Data sets of items, and labels that do not fit the model."""

import contextlib

import numpy as np
import pytest

import smoothjax as sj
from smoothjax._data.items import Items
from smoothjax._runs.inputs import rows_to_judge, warn_near_chance
from tests.helpers import assert_same
from tests.runs.helpers import X, Y
from tests.runs.helpers import run_line as run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Source:
    def __init__(self, item):
        self.item, self.seen = item, set()

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        assert type(index) is int
        self.seen.add(index)
        return self.item(index)


@pytest.mark.parametrize(
    "item, labels",
    [
        (lambda i: (X[i], int(Y[i])), None),
        (lambda i: {"image": X[i].astype(float), "label": np.eye(2)[Y[i]], "id": "a"}, None),
        (lambda i: X[i], np.eye(2)[Y]),
        (lambda i: (X[i], "ignored"), Y),
    ],
)
def test_a_data_set_is_read_only_where_it_is_certified(item, labels):
    source, indices = Source(item), [50, 3, 41, 9, 8, 7, 30, 59]
    found, expected = run(x=source, y=labels, indices=indices), run(indices=indices)
    assert source.seen == set(indices) and found.settings == expected.settings
    assert_same((found.label, found.count), (expected.label, expected.count))


def test_the_data_sets_and_tensors_of_pytorch():
    torch = pytest.importorskip("torch")
    x, y, expected = torch.tensor(X), torch.tensor(Y), run(every=6).settings
    assert run(x=torch.utils.data.TensorDataset(x, y), y=None, every=6).settings == expected
    assert run(x=x, y=y, every=6).settings == expected


@pytest.mark.parametrize(
    "inputs, message",
    [
        (Source(lambda i: (np.random.rand(1), 0)), "random transforms"),
        (Source(lambda i: (np.int16([i]), 0)), "floating point"),
        (Source(lambda i: (np.zeros(1 + i), 0)), r"inputs\[20\]` has shape \(21,\)"),
        (Source(lambda i: (X[i], "cat")), "must be a class index"),
        (Source(lambda i: (X[i], 0.5)), "must be a class index"),
        (Source(lambda i: (X[i], i // 20)), "from 0 to 1"),
        (Source(lambda i: X[i]), "must be a pair"),
        (Source(lambda i: {"image": X[i], "x": X[i], "y": 0}), "exactly one of the keys"),
        ([], "empty"),
        (X, "can be None only"),
    ],
)
def test_a_bad_data_set_touches_no_file(tmp_path, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(tmp_path / "run.tsv", x=inputs, y=None, every=20)
    assert not list(tmp_path.iterdir())


SORTED, RARE = np.repeat(np.arange(10), 200), (np.arange(2000) % 100 == 0).astype(int)


@pytest.mark.parametrize(
    "labels, answers, warns",
    [
        (SORTED, np.zeros_like(SORTED), True),
        (SORTED, np.arange(2000) % 10, True),
        (SORTED, np.full(2000, sj.ABSTAIN), True),
        (SORTED, np.maximum(SORTED, 1), False),  # Only the first class is hard.
        (SORTED[:200], np.arange(200) % 2, False),
        (RARE, RARE, False),
    ],
)
def test_the_order_of_the_classes_does_not_decide_the_warning(labels, answers, warns):
    rows = rows_to_judge(labels)
    assert rows <= len(labels) / 2
    label, prediction = labels[:rows], answers[:rows]
    with pytest.warns(UserWarning, match="chance") if warns else contextlib.nullcontext():
        warn_near_chance(label, prediction, 10)


def test_a_constant_model_is_noticed_on_sorted_data():
    with pytest.warns(UserWarning, match="where chance is"):
        run(x=np.zeros((300, 1), np.float32), y=np.repeat([0, 1], 150))


def test_a_label_that_changes_between_reads_is_refused():
    class Fickle(list):
        def __getitem__(self, index):
            self.append(0)
            return np.zeros(1, np.float32), len(self) % 2

    items = Items(Fickle([0]), None, first=0, integers=False)
    with pytest.raises(ValueError, match="changed between two reads"):
        items[np.array([0])]
