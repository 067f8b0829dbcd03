"""Tables as people save them: each reads like the clean one, or is refused with its cause."""

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax.datasets import read_table
from tests.helpers import KEY

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = "mass,kind,age\n1200.5,owl,3\n-0.25,ant,4\n7,owl,5\n"
X = np.float32([[1200.5, 3], [-0.25, 4], [7, 5]])


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "a.csv", **{"label_column": "kind"} | options)

    return read


@pytest.mark.parametrize(
    "text, encoding",
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace(",", "  "), "ascii"),
        (CLEAN.replace("1200", "1\xa0200"), "utf-8"),
        (CLEAN.replace(",", ";").replace("1200.5", "1.200,5").replace("0.25", "0,25"), "ascii"),
        (CLEAN.replace("1200.5", '"1,200.5"').replace("-", "\u2212"), "utf-8"),
        ("Animals, by kind\n\n" + CLEAN.replace("\n", ",\n,,,\n \n"), "ascii"),
        (CLEAN.replace(",", " , ").replace("kind", "Kind"), "ascii"),
        (",mass,kind,age\n0,1200.5,owl,3\n1,-0.25,ant,4\n2,7,owl,5", "ascii"),
    ],
)
def test_the_usual_forms(read, text, encoding):
    table = read(text, encoding)
    np.testing.assert_array_equal(table.inputs, X, strict=True)
    assert table.labels.tolist() == [1, 0, 1] and table.columns == ("mass", "age")


@pytest.mark.parametrize(
    "text, message",
    [
        (CLEAN.replace("kind", "sort"), "no column called 'kind'. Its header has 'mass', 'sort'"),
        (CLEAN.replace("age", "mass"), "more than one column called 'mass'"),
        (CLEAN.replace("age", "animalId"), "'animalId' of .* seems to name the rows"),
        (CLEAN.replace("-0.25", ""), "line 3: the column 'mass' is empty"),
        (CLEAN.replace("-0.25", "2 kg"), "line 3: the column 'mass' holds '2 kg'"),
        (CLEAN.replace("-0.25", "1e39"), "line 3: .* finite"),
        (CLEAN.replace("-0.25", '"0,25"'), "line 3: the column 'mass' holds '0,25'"),
        (CLEAN.replace("-0.25", "0,25"), "line 3: there are more cells"),
        (CLEAN.replace("ant", "NA"), "line 3: the label 'NA' is missing"),
        (CLEAN.replace("ant", "Owl"), "'Owl' and 'owl'"),
        (CLEAN + "1207.25,Total,12\n", "line 5: .* summary"),
        ("a,kind\n1,0.5\n", "no whole number"),
        ("a;kind\n1,234;0\n", "line 2: '1,234' .* `--decimal`"),
        ("a,kind\n", "no rows"),
        ("", "empty"),
    ],
)
def test_what_is_unclear_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_the_advice_works(read):
    assert read("a;kind\n1,234;0\n", decimal=",").inputs[0] == np.float32(1.234)
    assert read("a;kind\n1,234;0\n", decimal=".").inputs[0] == 1234
    text = CLEAN.replace("age", "id")
    assert read(text, ignore=["id"]).columns == ("mass",)
    np.testing.assert_array_equal(read(text, columns=["id", "mass"]).inputs, X[:, ::-1])
    assert read(CLEAN.replace("ant", "NA"), classes=["owl", "NA"]).labels.tolist() == [0, 1, 0]


def test_numbers_are_labels_unless_the_classes_are_numbers_too(read):
    text = "a,kind\n0,10\n0,2.0\n"
    assert read(text).labels.tolist() == [10, 2]
    assert read(text, classes=["02", "10"]).labels.tolist() == [1, 0]
    assert read("a,kind\nTRUE,1\nFALSE,-1\n").labels.tolist() == [1, 0]


def test_parquet_in_the_home_folder(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.setenv("HOME", str(tmp_path))
    columns = {"mass": X[:, 0], "label": pd.Categorical(["owl", "ant", "owl"]), "age": [3, 4, 5]}
    pd.DataFrame(columns, index=[9, 4, 7]).to_parquet(tmp_path / "a.parquet")
    inputs, labels = read_table("~/a.parquet")
    assert np.array_equal(inputs, X) and labels.tolist() == [1, 0, 1]
    (tmp_path / "a.parquet").write_text(CLEAN)
    with pytest.raises(ValueError, match="cannot be read as Parquet"):
        read_table("~/a.parquet")


def test_a_checkpoint_keeps_the_columns_the_classes_and_the_units(read, tmp_path):
    network = sj.models.MLP(2, 2, hidden=(), rngs=nnx.Rngs(0))
    sj.models.save(tmp_path / "model", network, sj.Gaussian(1), inputs=read(CLEAN).inputs)
    saved = sj.models.load(tmp_path / "model")
    table = read("Age,id,kind,mass\n3,1,owl,9\n", label_column=None, like=saved)
    assert table.inputs.tolist() == [[9, 3]] and table.labels.tolist() == [1]
    for text, message in [
        ("age,kind,mass\n3,owl,9\n4,ant,9\n", "trained on .'mass', 'age'"),
        ("mass,kind,age\n9,owl,3\n", "'owl' the label 0, but the model gives it 1"),
        ("mass,kind,age\n9,owl,36\n9,ant,48\n", "'age' from 3 to 5, but"),
    ]:
        with pytest.raises(ValueError, match=message):
            sj.certify_dataset(KEY, saved.model, *read(text), saved.noise)
