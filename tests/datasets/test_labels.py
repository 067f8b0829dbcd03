"""The labels of a folder are right, or are refused with advice that makes them so."""

import json
import re

import numpy as np
import pytest

import smoothjax as sj
from smoothjax._data.admitting import check_data
from smoothjax._data.classes import find_labels
from smoothjax._data.intake import Intake
from smoothjax.datasets import image_folder
from smoothjax.datasets._labels import label_subfolders
from smoothjax.datasets._text import read_classes
from tests.datasets.helpers import put
from tests.helpers import KEY

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fill(folder, *names):
    for name in names:
        put(folder / name)
    return folder


@pytest.mark.parametrize(
    "names", [["0", "1", "3"], ["00", "01", "03"], ["1", "2"], sorted(map(str, range(11)))]
)
def test_the_advice_for_numbered_folders_works(tmp_path, names):
    fill(tmp_path, *(f"{name}/1.png" for name in names))
    with pytest.raises(ValueError, match="in doubt") as error:
        image_folder(tmp_path)
    numbers, by_text = re.findall(r"`--classes (\S+)`", str(error.value))
    folder = image_folder(tmp_path, classes=read_classes(numbers))
    assert folder.labels.tolist() == list(map(int, names))
    check_data(None, folder.inputs, None, num_logits=20)
    folder = image_folder(tmp_path, classes=read_classes(by_text))
    assert folder.labels.tolist() == list(range(len(names)))


@pytest.mark.parametrize(
    "names",
    [
        ["train/a/1.png", "val/a/1.png", "meta/1.png"],
        ["seg_train/1.png", "seg_test/1.png"],
        ["train/a/1.png", "extra/1.png"],
    ],
)
@pytest.mark.parametrize("classes", [None, "sorted"])
def test_the_parent_of_splits_is_refused(tmp_path, names, classes):
    with pytest.raises(ValueError, match="look like splits"):
        image_folder(fill(tmp_path, *names), classes=classes)


def test_a_train_can_be_a_class_and_an_empty_folder_is_in_doubt(tmp_path):
    assert image_folder(fill(tmp_path, "bus/1.png", "train/1.png")).labels.tolist() == [0, 1]
    (tmp_path / "logs").mkdir()
    with pytest.raises(ValueError, match="no images in 'logs'"):
        image_folder(tmp_path)
    assert image_folder(tmp_path, classes="sorted").labels.tolist() == [0, 2]


@pytest.mark.parametrize("names", ["ac", "01", "abcd"])
def test_a_folder_with_another_number_of_classes_than_logits_is_refused(tmp_path, names):
    folder = image_folder(fill(tmp_path, *(f"{name}/1.png" for name in names)))
    with pytest.raises(ValueError, match=f"{len(names)} classes, but the model has 3 logits"):
        sj.certify_dataset(KEY, lambda x: x[:, 0, :3, 0], *folder, sj.Gaussian(1))
    folder = image_folder(tmp_path, classes=dict.fromkeys(names, 2))
    check_data(None, folder.inputs, None, num_logits=3)


def test_the_classes_of_a_loaders_data_set_are_counted_too():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.zeros(2, 3), torch.arange(2))
    data.classes = ["ant", "cat"]
    for inputs in (data, torch.utils.data.DataLoader(data)):
        with pytest.raises(ValueError, match="2 classes, but the model has 3 logits"):
            sj.certify_dataset(KEY, lambda x: x, inputs, None, sj.Gaussian(1))


def test_a_name_is_found_in_any_spelling_unless_two_classes_have_it(tmp_path):
    names = ["sea lion, otary", "crane", "crane", "Cardigan, corgi", "cardigan", "été"]
    (tmp_path / "a.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    classes = read_classes(str(tmp_path / "a.json"))
    asked = ["n01234567_sea_lion", "Otary", "Cardigan", "cardigan", "e\u0301te\u0301"]
    assert find_labels(asked, classes, "x").tolist() == [0, 0, 3, 4, 5]
    with pytest.raises(ValueError, match=r"'crane', .* \[1, 2\]"):
        find_labels(["crane"], classes, "x")
    (tmp_path / "a.json").write_text('{"0": ["n00000001", "crane"], "1": ["n00000002", "crane"]}')
    classes = read_classes(str(tmp_path / "a.json"))
    assert find_labels(["n00000002", "n00000001_crane"], classes, "x").tolist() == [1, 0]


def test_only_all_of_imagenets_ids_are_sorted_for_a_model_that_has_its_names(tmp_path):
    stored = Intake(classes=("tench", *["a"] * 998, "toilet tissue")).classes
    files = {f"n0{1440764 + number}": [tmp_path] for number in range(1000)}
    assert np.array_equal(label_subfolders(tmp_path, files, None, stored).labels, range(1000))
    files.popitem()
    with pytest.raises(ValueError, match="imagenet_class_index"):
        label_subfolders(tmp_path, files, None, stored)


@pytest.mark.parametrize(
    "text, options",
    [
        ("Filename;Width;Roi.X1;ClassId\n1.ppm;4;0;12\n0.ppm;4;0;7\n", {}),
        ("Width,ClassId,Path\n4,7,Test\\0.ppm\n4,12,Test/1.ppm\n", {}),
        ("0.ppm 7\n1.ppm 12\n", {}),
        ("id,label\n0,7\n1,12\n", {}),
        ("index,file,label\n0,1.ppm,12\n1,0.ppm,7\n", {}),
        (",id,label\n0,1,12\n1,0,7\n", {}),
        ("0\t12\t1.ppm\n1\t7\t0.ppm\n", {"label_column": 2}),
        ("row,id,label\n0,1,12\n1,0,7\n", {"file_column": "id"}),
        ("0.ppm 7.000000000000000000e+00\n1.ppm 1.200000000000000000e+01\n", {}),
        ("0.ppm\t3\t7\n1.ppm\t3\t12\n", {"label_column": "3"}),
        ("file,size,sign\n0.ppm,3,a\n1.ppm,3,b\n", {"label_column": "sign"}),
        ("ImageId,PredictionString\n0,a 1 2 3 4\n1,b 1 2 3 4 b 5 6 7 8\n", {}),
    ],
)
def test_a_file_of_labels(tmp_path, text, options):
    (fill(tmp_path, "0.ppm", "1.ppm") / "labels.csv").write_text(text)
    classes = {"a": 7, "b": 12}
    folder = image_folder(tmp_path, label_file=tmp_path / "labels.csv", classes=classes, **options)
    assert folder.labels.tolist() == [7, 12] and [path.stem for path in folder.paths] == ["0", "1"]


@pytest.mark.parametrize(
    "text, message",
    [
        ("7\n12\n", "names none of the images"),
        ("a.png,3,7\nb.png,3,12\n", "unclear which column"),
        ("file,width\na.png,3\nb.png,3\n", "unclear which column"),
        ('a.png,"x\nb.png,y\n', "quote is not closed"),
        ('a.png,"x\nb.png,y"\n', "quote is not closed"),
        ("a.png sea lion\nb.png owl\n", "unclear which column"),
        ("one,other,label\na,b,7\nb,a,1\n", "both 'one' and 'other' .* `--file-column`"),
        ("one,file,label\na,b.jpg,7\nb,a.jpg,1\n", "names none of the images"),
        ("a.png,7\nb.png,\n", "line 2: the label '' is missing"),
        ("a.png,7\nb.png,1\na.png,8\n", "second label on line 3"),
        ("a.png,7\nB.jpg,1\n", "'B.jpg' on line 2, and no row names 'b.png'"),
    ],
)
def test_an_unclear_file_of_labels_is_refused(tmp_path, text, message):
    (fill(tmp_path, "a.png", "b.png") / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        image_folder(tmp_path, label_file=tmp_path / "labels.csv")


@pytest.mark.parametrize(
    "names", [("n00000022", "n00000011"), ("n00000022_crane", "n00000011_crane")]
)
def test_imagenets_ids_tell_classes_apart(tmp_path, names):
    fill(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_text("file,label\na.png,{}\nb.png,{}\n".format(*names))
    assert image_folder(tmp_path, label_file=tmp_path / "labels.csv").labels.tolist() == [1, 0]


@pytest.mark.parametrize("first", ["0,1", "gone,0"])
def test_a_first_row_that_names_no_image_needs_no_question(tmp_path, first):
    (fill(tmp_path, "a.png", "b.png") / "labels.csv").write_text(f"{first}\na,1\nb,0\n")
    with pytest.warns(UserWarning, match="rows name no image, .* on line 1"):
        assert image_folder(tmp_path, label_file=tmp_path / "labels.csv").labels.tolist() == [1, 0]


def test_a_file_may_list_a_part_of_the_folder(tmp_path):
    (fill(tmp_path, "a.png", "b.png") / "test.txt").write_text("b.png 3")
    with pytest.warns(UserWarning, match=r"no row names 'a\.png'"):
        assert image_folder(tmp_path, label_file=tmp_path / "test.txt").labels.tolist() == [3]
    with pytest.raises(ValueError, match="--label-file"):
        image_folder(tmp_path)
