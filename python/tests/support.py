"""Helpers that write small models and images, compare labels and run the installed command."""

import json
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy import ndimage

DATA_DIRECTORY = Path(__file__).parents[2] / "tests" / "data"


def run_command(command_line, expected_status=0):
    command = [Path(sys.executable).with_name("slabwise"), *command_line.split()]
    process = subprocess.run(command, check=False, capture_output=True, text=True)
    assert process.returncode == expected_status, process.stderr
    return process


def write_onnx(path, nodes, constants, input_shape, opset=19):
    """Writes a graph whose input is named `x` and whose output is named `y`."""
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, input_shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return Path(path)


def write_linear_model(path, weights, biases, rank=3, window=8, channel_count=1, sigmoid=False):
    """Output channel `c` is `weights[c]` times the mean of the input channels, plus `biases[c]`."""
    kernel = np.repeat(np.float32(weights)[:, None] / channel_count, channel_count, 1)
    constants = {"w": kernel.reshape(*kernel.shape, *[1] * rank), "b": np.float32(biases)}
    nodes = [helper.make_node("Conv", ["x", "w", "b"], ["logits" if sigmoid else "y"])]
    nodes += [helper.make_node("Sigmoid", ["logits"], ["y"])] * sigmoid
    return write_onnx(path, nodes, constants, [1, channel_count, *[window] * rank])


def write_rounding_model(path="model.onnx", class_count=3, **options):
    """Writes a model whose argmax is its input value, rounded to the nearest label."""
    labels = np.arange(class_count)
    return write_linear_model(path, labels, -(labels**2) / 2, **options)


def generate_labels(shape=(16, 16, 16), seed=0, class_count=3):
    coarse = np.random.default_rng(seed).integers(0, class_count, [-(-size // 4) for size in shape])
    labels = np.kron(coarse, np.ones([4] * len(shape))).astype(np.uint8)
    return labels[tuple(slice(size) for size in shape)]


def generate_smooth_noise(shape, seed=0):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return (noise / noise.std()).astype(np.float32)


def write_nifti(path, values, spacing=1.0, unit="mm", affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    affine = np.diag([spacing] * 3 + [1.0]) if affine is None else affine
    image = nibabel.Nifti1Image(values, affine)
    image.header.set_xyzt_units(unit)
    nibabel.save(image, path)
    return Path(path)


def read_nifti(path):
    return np.asarray(nibabel.load(path).dataobj)


def edit_json(path, edit):
    content = json.loads(Path(path).read_text())
    edit(content)
    Path(path).write_text(json.dumps(content))


def compute_agreement(actual, expected):
    """Returns the fraction of equal voxels among those that are foreground in either label map."""
    assert actual.shape == expected.shape
    is_foreground = (actual > 0) | (expected > 0)
    return (actual == expected)[is_foreground].mean() if is_foreground.any() else 1.0


def list_outputs(directory):
    paths = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if not path.name.startswith("."))
