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
        (CLEAN.replace("\n", ",\n,,,\n \n"), "ascii"),
        ("# " + CLEAN, "ascii"),
        ('"mass" "kind" "age"\n"7" 1200.5 "owl" 3\n"2" -0.25 "ant" 4\n"9" 7 "owl" 5', "ascii"),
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
        (CLEAN.replace("ant", "owl\0"), "line 3: .* control character"),
        (CLEAN.replace("ant", "Owl"), "'Owl' and 'owl'"),
        (CLEAN + "1207.25,Total,12\n", "line 5: .* summary"),
        ("a,kind\n1,0.5\n", "no whole number"),
        ("a;kind\n1,234;0\n", "line 2: '1,234' .* `--decimal`"),
        ("a\tkind\n1.234\t0\n", "line 2: '1.234' .* `--decimal`"),
        (CLEAN.replace("ant", '"ant'), "quote is not closed"),
        (CLEAN.replace("owl", '"owl', 1).replace("ant", 'ant"'), "line 2: a quote is not closed"),
        ("a,kind\n1,5,0\n2,5,1\n", "line 2: there are more cells"),
        (CLEAN.replace("mass", "Unnamed: 0.1"), "'Unnamed: 0.1' of .* seems to name the rows"),
        (CLEAN.replace("mass", ""), "'column 1' of .* seems to name the rows"),
        ("X,a,kind\n" + "".join(f"{n},0.5,1\n" for n in range(1, 11)), "'X' of .* name the rows"),
        (",a,kind\n0,1,1\n1,2,1\nTotal,3,2\n", "line 4: 'Total' .* summary"),
        ("a,kind\n1700000001,0\n1700000002,1\n", "'a' has .* float32"),
        ("a,kind\n1700000001,0\n1700000002,1\n0,1\n", "'a' has .* float32"),
        ("a,b,sort\n1,2,other\n3,4,kind\n5,6,other\n", "no column called 'kind'. Its header has"),
        ("1.5,2,kind\n3,4,other\n5,6,kind\n", "has no header"),
        ('a,kind,note\n1,0,"\n2,1,"\n3,1,x\n', "line 2: a quote is not closed"),  # Ditto marks.
        ("X,a,kind\n" + "".join(f"{3 * n % 10},0.5,1\n" for n in range(10)), "'X' of .* the rows"),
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


@pytest.mark.parametrize("separator", ";\t|")
def test_the_decimal_mark_means_the_same_with_every_separator(read, separator):
    text = "a;kind\n1.234;0\n2.500;1\n".replace(";", separator)
    assert read(text, decimal=",").inputs.ravel().tolist() == [1234, 2500]


@pytest.mark.parametrize(
    "heading", ["Animals, by kind\n\n", "Animals,,\nYear,2024,\n", "# Animals\n"]
)
def test_a_heading_is_left_out_with_a_warning(read, heading):
    with pytest.warns(UserWarning, match="line 1: .'Animals.* left out as a heading"):
        np.testing.assert_array_equal(read(heading + CLEAN).inputs, X)


def test_an_accent_is_the_same_in_one_character_or_two(read):
    assert read("a,kind\n1,\u00e9t\u00e9\n2,e\u0301te\u0301\n3,owl\n").labels.tolist() == [1, 1, 0]
    assert read("1.5,e\u0301\n2.5,\u00e9\n", label_column=2).labels.tolist() == [0, 0]


def test_a_cell_may_have_several_lines(read):
    text = 'mass,kind,note\n1,owl,"seen twice,\nat night"\n?,ant,\n'
    assert read(text.replace("?", "2"), ignore=["note"]).inputs.tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="line 4: the column 'mass' holds"):
        read(text, ignore=["note"])


@pytest.mark.parametrize("label_column", [2, "2"])
def test_columns_have_numbers_with_and_without_a_header(read, label_column):
    for text in (CLEAN, CLEAN.partition("\n")[2]):
        table = read(text, label_column=label_column, columns=[3, 1])
        np.testing.assert_array_equal(table.inputs, X[:, ::-1])
        assert table.labels.tolist() == [1, 0, 1]
    assert table.columns == ("column 3", "column 1")


@pytest.mark.parametrize(
    "text, label_column, message",
    [
        ("1.5,0\n2.5,1\n", None, "has no header.* `--label-column`"),
        ("1.5,0\n2.5,1\n", 0, "counts its columns from 1 to 2"),
        ("1.5,target\n2.5,other\n3.5,other\n", None, "line 1: .* `--no-header`"),
        ("0,1,2\n1.5,2.5,0\n", 3, "line 1: .* `--no-header`"),
        ("400,410,kind\n1.5,2.5,owl\n1.5,2.5,owl\n", 3, "line 1: .* `--no-header`"),
        ("7,1.5,0\n3,2.5,1\n", 3, r"seems to name the rows.*`ignore=\[1\]`"),
        ("#DIV/0!,1,0\n1.5,2.5,1\n", 3, "line 1: .*#DIV/0!"),
        ("?,?,owl\n1.5,2.5,owl\n", 3, "line 1: the column 'column 1' holds '.'"),
        ("1.5,2.5\n1.5,2.5,0\n1.5,2.5,1\n", 3, "line 1: the label '' is missing"),
        ("1.5,0\n2,5,1\n3.5,1\n", 2, "line 2: there are more cells"),
    ],
)
def test_no_row_is_lost_for_want_of_a_header(read, text, label_column, message):
    with pytest.raises(ValueError, match=message):
        read(text, label_column=label_column)


def test_the_user_says_whether_numbers_are_titles(read):
    text = "0,1,2\n1.5,2.5,0\n"
    assert read(text, label_column=3, header=False).inputs.tolist() == [[0, 1], [1.5, 2.5]]
    assert read(text, label_column="2", header=True).inputs.tolist() == [[1.5, 2.5]]
    with pytest.raises(ValueError, match="2 may be the title of column 3"):
        read(text, label_column=2, header=True)
    assert read("400,410,kind\n1.5,2.5,owl\n").columns == ("400", "410")
    assert read("0,1,label\n1.5,2.5,owl\n", label_column=None).columns == ("0", "1")


MEASURED = np.random.default_rng(0).uniform(1, 9, (20, 3)).round(1).astype(np.float32)


def measurements(first, labels=(0, 1), scale=1):
    rows = [
        f"{a:g},{b:g},{c:g},{labels[n % 2]}\n"
        for n, (a, b, c) in enumerate(scale * MEASURED + 0.01)
    ]
    return "".join([first, *rows])


@pytest.mark.parametrize(
    "text",
    [
        measurements("2001,2002,2003,2004\n"),
        measurements("2001,2002,2003,0\n", scale=1000),  # Only its even steps give it away.
        measurements("7157,672,1956,0\n"),  # The numbers of genes.
        measurements("400,410,435,spam\n", ("ham", "spam")),
    ],
)
def test_titles_that_are_unlike_the_data_are_no_row(read, text):
    with pytest.raises(ValueError, match="line 1: it is unclear whether"):
        read(text, label_column=4)
    assert read(text, label_column=4, header=True).labels.tolist() == [0, 1] * 10
    assert len(read(text, label_column=4, header=False, classes="sorted").labels) == 21
    with pytest.raises(ValueError, match=r"line 2: .* may be their header"):
        read("a,b,c,d\n" + text, label_column=4)
    assert len(read("a,b,c,d\n" + text, label_column="d").labels) == 21


@pytest.mark.parametrize(
    "first, labels, title",
    [
        ("", (0, 1), 4),
        ("0,1,2,3\n", (0, 1), "3"),
        ("400,410,420,spam\n", ("ham", "spam"), "spam"),
    ],
)
def test_clear_numbers_need_no_question(read, first, labels, title):
    table = read(measurements(first, labels), label_column=title)
    np.testing.assert_allclose(table.inputs, MEASURED + 0.01, rtol=1e-6)
    assert table.labels.tolist() == [0, 1] * 10


@pytest.mark.parametrize("names", [[*range(10)] * 2, [8, *range(8, 1900, 100)]])
def test_an_untitled_index_may_repeat_itself(read, names):
    text = "".join(f"{name},0.5,1\n" for name in names)
    with pytest.raises(ValueError, match=r"'column 1' of .* seems to name the rows"):
        read(text, label_column=3)


def test_a_few_numbers_may_be_in_order_by_chance(read):
    text = "5.1,2.2,0.4,0.2,0\n" + "1.5,3.5,0.1,2.5,1\n7.5,0.5,4.5,0.1,0\n" * 10
    assert len(read(text, label_column=5).labels) == 21


def test_a_heading_may_start_with_a_number(read):
    with pytest.warns(UserWarning, match="line 1: .* left out as a heading"):
        table = read(measurements("|1x3 Cross validator\n"), label_column=4)
    assert table.labels.tolist() == [0, 1] * 10


def test_parquet_neither_loses_an_index_nor_invents_a_number(tmp_path):
    pytest.importorskip("pyarrow")
    path = tmp_path / "a.parquet"
    frame = pd.DataFrame({"mass": [0.5, 1.5], "age": [7, 3], "label": [1, 0]})
    frame.set_index("label").to_parquet(path)
    assert read_table(path).labels.tolist() == [1, 0]
    frame.set_index("age").to_parquet(path)
    with pytest.raises(ValueError, match=r"'age' of .* seems to name the rows"):
        read_table(path)
    assert read_table(path, columns=["age", "mass"]).inputs.tolist() == [[7, 0.5], [3, 1.5]]
    for seconds in ([None, 3], [1, 3]):
        frame.assign(age=pd.to_timedelta(seconds, "s")).to_parquet(path)
        with pytest.raises(ValueError, match="row 1: the column 'age'"):
            read_table(path)


def test_a_model_that_knows_only_numbers_refuses_a_wider_table(read, tmp_path):
    network = sj.models.MLP(1, 2, hidden=(), rngs=nnx.Rngs(0))
    inputs = read("1.5,0\n2.5,1\n", label_column=2).inputs
    sj.models.save(tmp_path / "model", network, sj.Gaussian(1), inputs=inputs)
    saved = sj.models.load(tmp_path / "model")
    assert read("3.5,1\n", label_column=None, like=saved).labels.tolist() == [1]
    with pytest.raises(ValueError, match="only by their numbers"):
        read("9,3,1\n", label_column=None, like=saved)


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
        ("age,kind,size\n3,owl,9\n4,ant,9\n", "does not have 'mass'"),
        ("mass,kind,age\n9,owl,3\n", "'owl' the label 0, but the model gives it 1"),
        ("mass,kind,age\n9,owl,36\n9,ant,48\n", "'age' from 3 to 5, but"),
    ]:
        with pytest.raises(ValueError, match=message):
            sj.certify_dataset(KEY, saved.model, *read(text), saved.noise)
