"""Exports PaddleSeg networks with reference logits: python benches/peers/paddle_networks.py

windows.py reads the files. This script also compares the labels of a 4K image with those of
PaddleSeg's sliding-window inference. It requires the environment of tests/data/make_paddle.py, a
release build, and the photo.jpg that inputs.py writes.
"""

import subprocess
import tempfile
from collections.abc import Callable

import numpy as np
import paddle
import paddle2onnx
from jobs import DATA_DIRECTORY, SLABWISE
from paddleseg import models
from paddleseg.core.infer import slide_inference
from PIL import Image


def create_deeplab() -> paddle.nn.Layer:
    backbone = models.backbones.mobilenetv3.MobileNetV3_large_x1_0_os8()
    return models.DeepLabV3P(19, backbone, (0, 3), (1, 12, 24, 36), aspp_out_channels=256)


def compare_labels(name: str, net: paddle.nn.Layer, window: tuple[int, ...]) -> None:
    """Prints the label agreement with PaddleSeg. Uses a PNG, because JPEG decoders differ."""
    image, (rows, columns) = (
        Image.open(DATA_DIRECTORY / "photo.jpg"),
        (size - 40 for size in window),
    )
    image.save(DATA_DIRECTORY / "photo.png", compress_level=1)
    flags = f"--preset mmseg --stride {rows},{columns} --mean 127.5 --std 127.5 --overwrite"
    command = f"predict photo.png -m {name}.onnx -o {name}.png {flags}"
    subprocess.run([SLABWISE, *command.split()], cwd=DATA_DIRECTORY, check=True)
    values = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1
    logits = slide_inference(net, paddle.to_tensor(values), window[::-1], (columns, rows))
    equal = logits.numpy()[0].argmax(0) == np.asarray(Image.open(DATA_DIRECTORY / f"{name}.png"))
    print(f"{name}: {equal.mean():.3%} of labels equal")


def export_network(
    name: str, create_network: Callable[[], paddle.nn.Layer], shape: tuple[int, ...]
) -> None:
    paddle.seed(0)
    net, window = (
        create_network(),
        np.random.default_rng(1).standard_normal((1, *shape), np.float32),
    )
    # Set the batch norm statistics from one input. Otherwise the untrained activations vanish.
    for layer in net.sublayers():
        if hasattr(layer, "_momentum"):
            layer._momentum = 0.0
    with paddle.no_grad():
        net(paddle.rand([2, 3, 256, 256]) * paddle.to_tensor([2.0, 5.0]).reshape([2, 1, 1, 1]) - 2)
        net.eval()
        f32_logits = net(paddle.to_tensor(window))[0].numpy()
    with tempfile.TemporaryDirectory() as directory:
        paddle.jit.save(net, f"{directory}/net", [paddle.static.InputSpec([1, *shape], "float32")])
        files = [
            f"{directory}/net.pdmodel",
            f"{directory}/net.pdiparams",
            str(DATA_DIRECTORY / f"{name}.onnx"),
        ]
        paddle2onnx.export(*files, opset_version=11)
    with paddle.no_grad():
        compare_labels(name, net, shape[1:])
        net.to(dtype="float64")
        f64_logits = net(paddle.to_tensor(window, "float64"))[0].numpy()
    np.savez(DATA_DIRECTORY / f"{name}.npz", window, f32_logits, f64_logits)


if __name__ == "__main__":
    DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    export_network("paddle-unet", lambda: models.UNet(19), (3, 800, 800))
    export_network("paddle-deeplab", create_deeplab, (3, 512, 1024))
