"""Columns of words and of codes: how they are read, and what a trained model makes of them."""

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax.datasets import read_table
from tests.helpers import KEY

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = "mass,home,label\n1.5,wood,1\n2.5,field,0\n3.5,wood,1\n"
FEW = {"num_samples": 200}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "a.csv").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "a.csv", **options)

    return read


def test_words_become_codes_in_their_sorted_order(read):
    table = read(CLEAN)
    assert table.inputs.tolist() == [[1.5, 1], [2.5, 0], [3.5, 1]]
    assert table.categories == {"home": ("field", "wood")}
    np.testing.assert_allclose(table.spread, [np.sqrt(2 / 3), 0])


def test_numbers_are_categories_only_if_they_are_named(read):
    text = "zip,mass,label\n02134,0.1,0\n123456789,0.1,1\n123456790,0.1,1\n"
    table = read(text, categorical=["zip"])
    assert table.categories == {"zip": ("02134", "123456789", "123456790")}
    assert table.inputs[:, 0].tolist() == [0, 1, 2]
    assert table.spread.tolist() == [0, 0]  # The mean of three times 0.1 is rounded.
    assert read("zip,mass,label\n2134.0,1,0\n", like=table).inputs.tolist() == [[0, 1]]
    assert read(CLEAN.replace("wood", "7").replace("field", "8")).categories == {}


def test_each_kind_of_gap_is_a_category_of_its_own(read):
    with pytest.warns(UserWarning, match=r"'' in 'home', '\?' in 'home', 'NA' in 'home'"):
        table = read(CLEAN + "4.5, ?,0\n5.5,,0\n6.5,NA,0\n")
    assert table.inputs[:, 1].tolist() == [4, 3, 4, 1, 0, 2]
    assert read("mass,home,label\n1,?,0\n", like=table).inputs.tolist() == [[1, 1]]


@pytest.mark.parametrize(
    "text, message",
    [
        (CLEAN.replace("2.5", "heavy"), "line 3: the column 'mass' holds 'heavy'"),
        ("mass,label\n1.5,0\nheavy,1\n?,1\n?,0\n", "line 3: the column 'mass' holds 'heavy'"),
        (CLEAN.replace(".5", " kg"), "line 2: the column 'mass' holds '1 kg'"),
        (CLEAN.replace("field", "7"), "line 3: the column 'home' holds '7' among words"),
        (CLEAN.replace("field", "Wood"), "line 3: .* both 'Wood' and 'wood'"),
        (CLEAN.replace("field", "wood\u200b"), "line 3: .* Spell them alike"),
        (CLEAN.replace("field", "wood\0"), "line 3: .* control character"),
        (CLEAN.replace("wood", "?").replace("field", "?"), "line 2: the column 'home' holds '.'"),
        (CLEAN + "7.5,Total,2\n", "line 5: 'Total' looks like the name of a summary"),
        ("name,label\n" + "".join(f"Ann {n},1\n" for n in "abcdefghij"), "may be names"),
        ("label,a,b\n0,x,u\n1,y,v\n1,v\n", "line 4: the row ends before the column 'b'"),
    ],
)
def test_what_may_not_be_categories_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("cell", ["7", "Wood", "Total"])
def test_naming_a_column_settles_the_doubt(read, cell):
    table = read(f"{CLEAN}4.5,{cell},0\n", categorical=["home"])
    assert table.categories == {"home": (cell, "field", "wood")}


def test_cells_that_look_alike_are_one_category(read):
    table = read("a,b,label\n1.5,caf\u00e9 bar,0\n2,cafe\u0301\u00a0bar,1\n")
    assert table.categories == {"b": ("caf\u00e9 bar",)}


def test_a_named_column_is_not_taken_for_an_index(read):
    assert read("shop id,label\n7,0\n7,1\n", categorical=[1]).categories == {"shop id": ("7",)}


def test_a_later_table_gets_the_codes_of_the_first(read):
    first = read(CLEAN)
    assert read("label,Home,mass\n1,WOOD,9\n", like=first).inputs.tolist() == [[9, 1]]
    for cell, problem in [("sea", "holds 'sea'"), ("", "is empty"), ("1", "holds '1'")]:
        with pytest.raises(ValueError, match=f"line 3: the column 'home' {problem}, but the model"):
            read(f"mass,home,label\n1,wood,1\n2,{cell},0\n", like=first)
    with pytest.raises(ValueError, match="line 2: the column 'mass' holds 'light'"):
        read("mass,home,label\nlight,wood,1\n", like=first)
    with pytest.raises(ValueError, match="takes 'mass' as numbers"):
        read(CLEAN, like=first, categorical=["mass"])


def test_titles_name_the_columns_of_a_file_without_a_header(read):
    rows = CLEAN.partition("\n")[2]
    first = read(rows, titles=["mass", "home", "kind"], label_column="kind")
    assert first.columns == read(rows, like=first).columns == ("mass", "home")
    assert read("kind,home,mass\n0,wood,9\n", like=first).inputs.tolist() == [[9, 1]]
    with pytest.raises(ValueError, match=r"has 4 columns and no header\. The model was trained"):
        read(rows.replace("\n", ",0.5\n"), like=first)
    with pytest.raises(ValueError, match="has a header"):
        read(CLEAN, titles=["a", "b", "label"])


def animals():
    """The class is the sign of the mass in a field or a wood, and the opposite in a town."""
    random = np.random.default_rng(0)
    mass = random.choice([-1000.0, 1000.0], 256)
    home = random.choice(["field", "town", "wood"], 256)
    zone = pd.Categorical(random.choice([10, 20], 256))
    labels = ((mass > 0) != (home == "town")).astype(int)
    return pd.DataFrame({"home": home, "mass": mass, "zone": zone}), labels


FRAME, LABELS = animals()
NOISE = sj.Gaussian([0, 200, 0])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    options = {"epochs": 10, "loss": sj.gaussian_loss, "progress": False}
    trained = sj.train(KEY, FRAME, LABELS, NOISE, **options)
    path = tmp_path_factory.mktemp("categories") / "model"
    sj.models.save(path, trained, NOISE)
    return sj.models.load(path).model


def test_every_form_of_a_table_gets_the_models_codes(model):
    # Read by themselves, these rows give "town" the code 0, which the model has for "field".
    rows = np.flatnonzero(FRAME.home != "field")[:8]
    frame = FRAME.iloc[rows].astype({"zone": float})[["zone", "mass", "home"]]
    labelled = frame.assign(label=LABELS[rows])
    alone = read_table(labelled, categorical=["zone"]).inputs
    forms = [
        frame,
        [row for _, row in frame.iterrows()],
        read_table(labelled, like=model).inputs,
        np.array(read_table(labelled, like=model).inputs),
        alone,
        list(alone),
    ]
    for inputs in forms:
        cert = sj.certify(KEY, model, inputs, NOISE, **FEW)
        assert cert.prediction.tolist() == LABELS[rows].tolist()
        assert (cert.radius > 200).all()


@pytest.mark.parametrize(
    "inputs, message",
    [
        (FRAME.assign(home="sea"), "row 1: the column 'home' holds 'sea'"),
        (FRAME.assign(home=None), "row 1: the column 'home' is empty"),
        (FRAME.assign(zone=1), "row 1: the column 'zone' holds '1'"),
        (FRAME.assign(mass="?"), "row 1: the column 'mass' holds '.', which is no number"),
        (np.float32([[-1, 5, 0]]), "has -1 for the categorical column 'home'"),
        (read_table(FRAME.astype({"zone": int}).assign(label=0)).inputs, "'zone' was read as num"),
    ],
)
def test_a_model_is_never_given_a_guess(model, inputs, message):
    with pytest.raises(ValueError, match=message):
        sj.predict(KEY, model, inputs, NOISE, **FEW)


def test_noise_on_a_category_is_refused_with_the_cure(model, tmp_path):
    noise = sj.Gaussian(200)
    calls = [
        lambda: sj.train(KEY, FRAME, LABELS, noise),
        lambda: sj.fit(KEY, model, FRAME, LABELS, noise, epochs=1),
        lambda: sj.certify(KEY, model, FRAME, noise),
        lambda: sj.certify_dataset(KEY, model, FRAME, LABELS, noise),
        lambda: sj.models.save(tmp_path / "model", model, noise),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"'home', 'zone'.*Gaussian\(\[0, 200, 0\]\)"):
            call()


def test_a_cascade_needs_one_set_of_codes(model, tmp_path):
    network = sj.models.MLP(3, 2, hidden=(), rngs=nnx.Rngs(0))
    sj.models.save(tmp_path / "model", network, NOISE, inputs=FRAME[FRAME.home != "field"])
    with pytest.raises(ValueError, match="different codes"):
        sj.Cascade([model, sj.models.load(tmp_path / "model").model], [1.0])
