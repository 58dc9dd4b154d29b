"""Tests ONNX attributes against the operator schemas and ONNX Runtime, and recipe lookup."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import slabwise
from onnx import helper
from support import generate_labels, run_command, write_nifti, write_onnx, write_rounding_model

pytestmark = pytest.mark.usefixtures("working_directory")

INPUT_SHAPE = [1, 3, 8, 8]
# The attributes of supported operators that are rejected regardless of their value.
REJECTED_ATTRIBUTES = {
    "Constant": {"sparse_value", "value_string", "value_strings"},
}


def get_load_error(operator, attribute_names):
    node = helper.make_node(operator, ["x"], ["y"], **dict.fromkeys(attribute_names, 1))
    try:
        slabwise.Model(write_onnx("model.onnx", [node], {}, INPUT_SHAPE))
    except slabwise.SlabwiseError as error:
        return str(error)
    return ""


def test_every_attribute_in_the_schemas_is_classified():
    attributes = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        opset_11_schema = onnx.defs.has(schema.name, 11) and onnx.defs.get_schema(schema.name, 11)
        if schema.domain == "" and (
            not opset_11_schema or schema.since_version >= opset_11_schema.since_version
        ):
            attributes.setdefault(schema.name, set()).update(schema.attributes)
    rejected, supported_count = {}, 0
    for operator, names in attributes.items():
        message = get_load_error(operator, [*names, "future_attribute"])
        assert operator in message
        reported_names = set(re.findall(rf"(\w+) of {operator}\b", message))
        if reported_names:
            supported_count += 1
            assert "future_attribute" in reported_names
            rejected[operator] = reported_names - {"future_attribute"}
    assert supported_count > 50
    assert {operator: names for operator, names in rejected.items() if names} == REJECTED_ATTRIBUTES


def run_onnx_runtime(path, image):
    return onnxruntime.InferenceSession(path).run(None, {"x": image[None]})[0][0]


@pytest.mark.parametrize("select_last_index", [0, 1])
def test_argmax_breaks_ties_as_onnx_runtime_does(select_last_index):
    image = np.random.default_rng(0).integers(0, 2, INPUT_SHAPE[1:]).astype(np.float32)
    node = helper.make_node("ArgMax", ["x"], ["y"], axis=1, select_last_index=select_last_index)
    path = write_onnx("model.onnx", [node], {}, INPUT_SHAPE)
    assert np.array_equal(slabwise.segment(image, path), run_onnx_runtime(path, image)[0])


@pytest.mark.parametrize("mode", ["wrap", "reflect", "edge", "constant"])
def test_negative_pads_crop_before_padding(mode):
    image = np.random.default_rng(0).normal(size=INPUT_SHAPE[1:]).astype(np.float32)
    node = helper.make_node("Pad", ["x", "pads"], ["y"], mode=mode)
    path = write_onnx(
        "model.onnx", [node], {"pads": np.int64([0, 0, 2, -3, 0, 0, -2, 3])}, INPUT_SHAPE
    )
    assert np.array_equal(slabwise.segment(image, path), run_onnx_runtime(path, image).argmax(0))


@pytest.mark.parametrize(
    ("operator", "attributes", "expected"),
    [
        ("Gelu", {"approximate": "sigmoid"}, "approximate"),
        ("MaxPool", {"kernel_shape": [1, 1], "auto_pad": "same_upper"}, "auto_pad"),
        ("MaxPool", {"kernel_shape": [3, 3], "auto_pad": "VALID", "pads": [1] * 4}, "auto_pad"),
        ("LeakyRelu", {"alpha": 1}, "alpha does not have the type"),
    ],
)
def test_an_invalid_attribute_value_is_rejected(operator, attributes, expected):
    node = helper.make_node(operator, ["x"], ["y"], **attributes)
    with pytest.raises(slabwise.SlabwiseError, match=expected):
        slabwise.Model(write_onnx("model.onnx", [node], {}, INPUT_SHAPE))


def test_labels_are_cast_only_to_a_type_that_represents_them():
    def write_model(data_type):
        argmax = helper.make_node("ArgMax", ["x"], ["labels"], axis=1)
        cast = helper.make_node("Cast", ["labels"], ["y"], to=data_type)
        return write_onnx("model.onnx", [argmax, cast], {}, INPUT_SHAPE)

    image = np.random.default_rng(0).normal(size=INPUT_SHAPE[1:]).astype(np.float32)
    labels = slabwise.segment(image, write_model(onnx.TensorProto.UINT8))
    assert np.array_equal(labels, image.argmax(0))
    with pytest.raises(slabwise.SlabwiseError, match="BOOL"):
        slabwise.Model(write_model(onnx.TensorProto.BOOL))


@pytest.mark.parametrize(("operator", "is_noop"), [("ReduceL2", 1), ("ReduceMean", 0)])
def test_empty_reduction_axes_follow_the_specification(operator, is_noop):
    image = np.random.default_rng(0).normal(1, size=INPUT_SHAPE[1:]).astype(np.float32)
    reduce = helper.make_node(operator, ["x", "axes"], ["reduced"], noop_with_empty_axes=is_noop)
    multiply = helper.make_node("Mul", ["x", "reduced"], ["y"])
    path = write_onnx("model.onnx", [reduce, multiply], {"axes": np.int64([])}, INPUT_SHAPE)
    expected = image * (np.abs(image) if is_noop else image.mean())
    assert np.array_equal(slabwise.segment(image, path), expected.argmax(0))


@pytest.mark.parametrize(
    ("model_name", "recipe_name"),
    [("link.onnx", "model.toml"), ("model.onnx", "model.onnx.toml"), ("model.onnx", "model.TOML")],
)
def test_recipe_is_found_through_a_symlink_or_by_an_alternative_name(model_name, recipe_name):
    labels = generate_labels()
    Path("link.onnx").symlink_to(write_rounding_model())
    write_nifti("scan.nii", labels * 100)
    command_line = f"predict scan.nii -o labels.nii -m {model_name} --overwrite"
    assert "no recipe" in run_command(command_line).stderr.splitlines()[0]
    Path(recipe_name).write_text("std = 100")
    assert recipe_name in run_command(command_line).stderr.splitlines()[0]
    assert np.array_equal(slabwise.segment(labels[None] * 100, model_name), labels)


def test_largest_accepts_a_single_label():
    image = np.zeros((1, 8, 8, 8), np.uint8)
    image[0, :2], image[0, 4, 4, 4] = 1, 1
    Path("model.toml").write_text("largest = 1")
    assert slabwise.segment(image, write_rounding_model()).sum() == 128
