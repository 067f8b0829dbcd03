import numpy as np
import pytest

from smoothjax.datasets._npz import read_npz

pytestmark = pytest.mark.filterwarnings("error")

X, Y = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 2, 2), np.array([2, 0, 1])


def read(tmp_path, arrays, split="test"):
    np.savez(tmp_path / "data.npz", **arrays)
    return read_npz(tmp_path / "data.npz", split)


@pytest.mark.parametrize(
    "arrays",
    [
        {"inputs": X, "labels": Y, "x_test": 1 - X, "y_test": 2 - Y},
        {"x_train": 1 - X, "y_train": 2 - Y, "x_test": X, "y_test": Y},
        {"test_images": X, "test_labels": Y[:, None], "val_images": 1 - X},
        {"images": X, "labels": np.eye(3)[Y], "names": np.array([{}])},
        {"X": X, "y": Y.astype(float)},
        {"arr_0": X, "arr_1": Y},
    ],
)
def test_the_usual_forms(tmp_path, arrays):
    inputs, labels = read(tmp_path, arrays)
    np.testing.assert_array_equal(inputs, X, strict=True)
    np.testing.assert_array_equal(labels, Y, strict=True)


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"x": X, "images": X, "y": Y}, "one array of inputs"),
        ({"x_train": X, "y_train": Y}, "`x_test` and `y_test`"),
        ({"x_test": X, "x": X, "y": Y}, "one array of inputs"),
        ({"x": X, "y": Y[:2]}, "a label for each input"),
        ({"x": X, "y": np.full((3, 2), 0.5)}, "single 1"),
        ({"x": X, "y": np.ones((3, 2))}, "single 1"),
        ({"x": X, "y": [0, np.nan, 1]}, "missing values"),
        ({"x": X, "y": ["a", "b", "c"]}, "Number the classes"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, arrays)


def test_a_damaged_file_is_named(tmp_path):
    np.savez(path := tmp_path / "data.npz", x=X, y=Y)
    path.write_bytes(path.read_bytes().replace(X.tobytes(), (1 - X).tobytes()))
    with pytest.raises(ValueError, match=r"data\.npz does not hold.*CRC"):
        read_npz(path, "test")
