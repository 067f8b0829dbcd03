"""`from_function` on ONNX files, which are written here node by node."""

import jax
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._cli import main

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((5, 4, 4, 3), np.float32)
KERNEL = RANDOM.normal(size=(48, 3)).astype(np.float32)
LOGITS = np.moveaxis(IMAGES, 3, 1).reshape(5, 48) @ KERNEL


def write(path, *, rows="rows", kernel=KERNEL, outputs=("logits",), more_nodes=(), **options):
    """A linear classifier of images with their channels first."""
    helper = onnx.helper
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "kernel"], ["logits"]),
        *more_nodes,
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [rows, 3, 4, 4])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [onnx.numpy_helper.from_array(kernel, "kernel")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path, **options)
    return path


@pytest.mark.parametrize("rows", ["rows", 1, 2])
def test_a_file_takes_any_batch_with_its_channels_on_either_side(rows, tmp_path):
    model = sj.from_function(write(tmp_path / "net.onnx", rows=rows))
    for images in (IMAGES, np.moveaxis(IMAGES, 3, 1)):
        np.testing.assert_allclose(model(images), LOGITS, atol=1e-5)


def test_a_file_that_takes_float32_may_get_large_values_without_noise(tmp_path):
    model = sj.from_function(write(tmp_path / "net.onnx"), independent_rows=True)
    images = IMAGES.astype(float)
    images[..., 0] += 20240101
    found = sj.predict(jax.random.key(0), model, images, sj.Gaussian([0, 0.1, 0.1]))
    np.testing.assert_array_equal(found, model(images).argmax(1))


def test_one_of_several_outputs_must_be_named(tmp_path):
    path = write(tmp_path / "net.onnx", outputs=("flat", "logits"))
    with pytest.raises(ValueError, match=r"\['flat', 'logits'\]. Name the one"):
        sj.from_function(path)
    np.testing.assert_allclose(sj.from_function(path, output="logits")(IMAGES), LOGITS, atol=1e-5)


def test_files_that_would_get_a_false_certificate_or_none_are_refused(tmp_path):
    path = tmp_path / "net.onnx"
    with pytest.raises(FileNotFoundError):
        sj.from_function(path)
    path.write_bytes(b"Not a model.")
    with pytest.raises(ValueError, match=r"cannot open .*net\.onnx"):
        sj.from_function(path)
    with pytest.raises(ValueError, match="NaN in its weight 'kernel'"):
        sj.from_function(write(path, kernel=np.where(KERNEL > 1, np.nan, KERNEL)))
    dynamic = onnx.helper.make_node("DynamicQuantizeLinear", ["flat"], ["bytes", "scale", "zero"])
    with pytest.raises(ValueError, match="one scale from the whole batch"):
        sj.from_function(write(path, more_nodes=[dynamic]))


def test_a_classifier_that_lists_its_classes_votes_by_its_label(tmp_path):
    """Its graph is as converters of scikit-learn write it: a label, and a map of scores."""
    helper = onnx.helper
    types = onnx.TensorProto
    options = {"domain": "ai.onnx.ml", "classlabels_strings": ["dark", "bright", "red"]}
    weights = {"coefficients": KERNEL.T.ravel().tolist(), "intercepts": [0.0] * 3}
    nodes = [
        helper.make_node("LinearClassifier", ["x"], ["label", "scores"], **options, **weights),
        helper.make_node("ZipMap", ["scores"], ["by_name"], **options),
    ]
    by_name = helper.make_map_type_proto(
        types.STRING, helper.make_tensor_type_proto(types.FLOAT, [])
    )
    outputs = [
        helper.make_tensor_value_info("label", types.STRING, [None]),
        helper.make_value_info("by_name", helper.make_sequence_type_proto(by_name)),
    ]
    inputs = [helper.make_tensor_value_info("x", types.FLOAT, [None, 48])]
    graph = helper.make_graph(nodes, "converted", inputs, outputs)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "net.onnx")

    model = sj.from_function(tmp_path / "net.onnx")
    assert model.intake.classes == ("dark", "bright", "red")
    x = RANDOM.normal(size=(20, 48)).astype(np.float32)
    np.testing.assert_array_equal(model(x), np.eye(3)[(x @ KERNEL).argmax(1)])


@pytest.mark.parametrize("classes", [(1, 2, 3), ("dark", "bright", "red")])
@pytest.mark.parametrize("shape", [[-1], [1, -1]])
def test_a_label_that_is_looked_up_has_the_classes_of_its_table(classes, shape, tmp_path):
    """As skl2onnx writes an ensemble without ZipMap. Its member lists classes of its own."""
    helper = onnx.helper
    types = onnx.TensorProto
    member = {"coefficients": KERNEL.T.ravel().tolist(), "classlabels_ints": [0, 1, 2]}
    member["intercepts"] = [0.0] * 3
    nodes = [
        helper.make_node("LinearClassifier", ["x"], ["own", "p"], domain="ai.onnx.ml", **member),
        helper.make_node("ArgMax", ["p"], ["index"], axis=1),
        helper.make_node("ArrayFeatureExtractor", ["table", "index"], ["row"], domain="ai.onnx.ml"),
        helper.make_node("Reshape", ["row", "shape"], ["label"]),
    ]
    table = onnx.numpy_helper.from_array(np.array(classes), "table")
    weights = [table, onnx.numpy_helper.from_array(np.array(shape), "shape")]
    outputs = [
        helper.make_tensor_value_info("label", table.data_type, None),
        helper.make_tensor_value_info("p", types.FLOAT, [None, 3]),
    ]
    inputs = [helper.make_tensor_value_info("x", types.FLOAT, [None, 48])]
    graph = helper.make_graph(nodes, "converted", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "net.onnx")

    model = sj.from_function(tmp_path / "net.onnx")
    assert model.intake.classes == tuple(map(str, classes))
    x = IMAGES.reshape(5, 48) - 0.5
    np.testing.assert_array_equal(model(x), np.eye(3)[(x @ KERNEL).argmax(1)])


def test_the_command_certifies_a_file_and_knows_it_by_its_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", inputs=IMAGES, labels=LOGITS.argmax(1))
    command = "certify --model net.onnx --data data.npz --sigma 0.01 --num-samples 100 --out r.tsv"
    apart = {"save_as_external_data": True, "size_threshold": 0, "location": "net.onnx.data"}
    write("net.onnx", **apart)
    main(command.split())
    stored = sj.read_run("r.tsv")
    assert stored.prediction.tolist() == LOGITS.argmax(1).tolist()
    assert stored.settings["independent_rows"] is False

    (tmp_path / "net.onnx.data").unlink()
    write("net.onnx", kernel=KERNEL * np.float32(1.001), **apart)
    with pytest.raises(SystemExit):
        main(command.split())
    assert "differ: weights" in capsys.readouterr().err
