"""Writes the PaddleSeg fixtures: python tests/data/make_paddle.py

It needs a separate environment: paddlepaddle 2.6.2, paddleseg 2.8.0 (--no-deps), paddle2onnx
1.3.1, numpy 1.26.4, opencv-python-headless 4.10.0.84 and PaddleSeg's other dependencies.
"""

import tempfile
from pathlib import Path

import paddle
import paddle2onnx
from paddleseg.models import DeepLabV3P, unet
from paddleseg.models.backbones import mobilenetv3
from window import generate_window

OUTPUT_DIRECTORY = Path(__file__).parent / "networks"
INPUT_SHAPE = (3, 22, 30)


class NarrowUNet(unet.UNet):
    """PaddleSeg's UNet with a sixteenth of the channels and three levels."""

    def __init__(self):
        super().__init__(num_classes=3)
        conv_block = unet.layers.ConvBNReLU
        self.encode.double_conv = paddle.nn.Sequential(conv_block(3, 4, 3), conv_block(4, 4, 3))
        down_blocks = [self.encode.down_sampling(*channels) for channels in [(4, 8), (8, 8)]]
        self.encode.down_sample_list = paddle.nn.LayerList(down_blocks)
        up_blocks = [
            unet.UpSampling(*channels, align_corners=False) for channels in [(8, 4), (4, 4)]
        ]
        self.decode.up_sample_list = paddle.nn.LayerList(up_blocks)
        self.cls = self.conv = paddle.nn.Conv2D(4, 3, 3, padding=1)


class NarrowMobileNet(paddle.nn.Layer):
    """A stem and two MobileNetV3 blocks: one with squeeze-and-excitation, one dilated."""

    feat_channels = (8, 8)

    def __init__(self):
        super().__init__()
        self.stem = mobilenetv3.ConvBNLayer(3, 8, 3, 2, 1, act="hardswish")
        self.first = mobilenetv3.ResidualUnit(8, 16, 8, 5, 2, True, "hardswish")
        self.second = mobilenetv3.ResidualUnit(8, 12, 8, 3, 1, False, "relu", dilation=2)

    def forward(self, x):
        low_level_features = self.stem(x)
        return [low_level_features, self.second(self.first(low_level_features))]


def build_narrow_deeplab():
    net = DeepLabV3P(3, NarrowMobileNet(), (0, 1), (1, 2, 3), aspp_out_channels=4)
    decoder = net.head.decoder
    conv_block = unet.layers.SeparableConvBNReLU
    decoder.conv_bn_relu1 = unet.layers.ConvBNReLU(8, 4, 1)
    decoder.conv_bn_relu2, decoder.conv_bn_relu3 = (conv_block(n, 6, 3, padding=1) for n in (8, 6))
    decoder.conv = paddle.nn.Conv2D(6, 3, 1)
    return net


class WithArgmax(paddle.nn.Layer):
    """Outputs labels instead of logits, as PaddleSeg's default export does."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return paddle.argmax(self.net(x)[0], axis=1, dtype="int32")


def write_fixture(name, build_network):
    paddle.seed(0)
    net = build_network()
    net.eval()
    for parameter in net.state_dict().values():
        if parameter.ndim == 1:
            parameter.set_value(parameter + 0.3 * paddle.rand(parameter.shape))
    net(paddle.to_tensor(generate_window(INPUT_SHAPE), "float32"))[0].numpy().tofile(
        OUTPUT_DIRECTORY / f"{name}.f32"
    )
    with tempfile.TemporaryDirectory() as directory:
        dynamic_input = paddle.static.InputSpec([None, 3, None, None], "float32")
        paddle.jit.save(WithArgmax(net), f"{directory}/net", [dynamic_input])
        paths = [
            f"{directory}/net.pdmodel",
            f"{directory}/net.pdiparams",
            str(OUTPUT_DIRECTORY / f"{name}.onnx"),
        ]
        paddle2onnx.export(*paths, opset_version=11)


if __name__ == "__main__":
    write_fixture("paddleseg", NarrowUNet)
    write_fixture("paddle-deeplab", build_narrow_deeplab)
