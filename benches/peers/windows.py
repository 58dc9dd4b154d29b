"""Benchmarks one window per network.

Usage: python benches/peers/windows.py speed|avx2|accuracy [NETWORK...]

`speed` times slabwise, PyTorch, ONNX Runtime and OpenVINO. `avx2` restricts slabwise, PyTorch and
OpenVINO to AVX2; ONNX Runtime has no such setting. `accuracy` reports the relative L2 error of
slabwise and of PyTorch in f32, against PyTorch in f64. PaddleSeg's networks are included once
paddle_networks.py has exported them; their reference is Paddle.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import networks
import numpy as np
import onnxruntime
import torch
from inputs import render_page
from jobs import DATA_DIRECTORY, SCRIPT_DIRECTORY, get_openvino_precisions
from peer import load_openvino
from torch import Tensor

PADDLE_WINDOWS = {"paddle-unet": (3, 800, 800), "paddle-deeplab": (3, 512, 1024)}
AVX2_ENVIRONMENT = {
    "SLABWISE_NO_AVX512": "1",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def get_onnx_path(name: str) -> Path:
    return (
        DATA_DIRECTORY / f"{name}.onnx"
        if name in PADDLE_WINDOWS
        else networks.export_onnx(name, DATA_DIRECTORY)
    )


def run_slabwise(name: str, window: Tensor) -> tuple[float, Tensor]:
    """Runs `window` with slabwise, and returns the seconds per window and the logits."""
    files = [DATA_DIRECTORY / "window.f32", DATA_DIRECTORY / "logits.f32"]
    window.numpy().tofile(files[0])
    shape = ",".join(map(str, window.shape[1:]))
    arguments = [str(get_onnx_path(name)), shape, *map(str, files)]
    command = ["cargo", "bench", "-q", "--bench", "window", "--", *arguments]
    stdout = subprocess.run(
        command, cwd=SCRIPT_DIRECTORY, check=True, stdout=subprocess.PIPE
    ).stdout
    return float(stdout.split()[0]), torch.from_numpy(np.fromfile(files[1], np.float32))


def load_onnxruntime(path: Path) -> Callable[[Tensor], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda window: session.run(None, {session.get_inputs()[0].name: window.numpy()})


def load_openvino_network(precision: str, name: str) -> Callable[[Tensor], object]:
    return load_openvino(get_onnx_path(name), precision)


def measure_median_seconds(peer: Callable[[Tensor], object], window: Tensor) -> float:
    """Returns the median time of `peer` after one warm-up run. Slow peers get fewer runs."""
    peer(window)
    times: list[float] = []
    while sum(times) < (5 if len(times) < 3 else 1):
        start = time.perf_counter()
        peer(window)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


# The fastest peers run first, to minimize machine drift since slabwise's measurement.
PEERS: dict[str, Callable[[str], Callable[[Tensor], object]]] = {
    **{
        f"OpenVINO {precision}": partial(load_openvino_network, precision)
        for precision in get_openvino_precisions()
    },
    "ONNX Runtime": lambda name: load_onnxruntime(get_onnx_path(name)),
    "PyTorch": lambda name: torch.inference_mode()(networks.build_network(name).forward),
}


def measure_speed(peers: list[str], name: str, window: Tensor) -> str:
    slabwise_seconds = run_slabwise(name, window)[0]

    def measure_peer(peer: str) -> str:
        if peer == "PyTorch" and name in PADDLE_WINDOWS:
            return ""
        seconds = measure_median_seconds(PEERS[peer](name), window)
        return f"{seconds:.3f} s ({seconds / slabwise_seconds:.1f}×)"

    return " | ".join([f"{slabwise_seconds:.3f} s", *map(measure_peer, peers)])


def format_errors(name: str, values: Tensor, f32_logits: Tensor, f64_logits: Tensor) -> str:
    outputs = run_slabwise(name, values)[1], f32_logits.flatten()
    slabwise_error, peer_error = (
        (actual - f64_logits.flatten()).norm() / f64_logits.norm() for actual in outputs
    )
    return f"{slabwise_error:.1e} ({peer_error:.1e})"


def measure_accuracy(name: str, window: Tensor) -> str:
    """Returns the error cells for noise and for raw Hounsfield values (air with some tissue)."""
    if name in PADDLE_WINDOWS:
        saved = np.load(DATA_DIRECTORY / f"{name}.npz")
        return format_errors(name, *(torch.from_numpy(saved[key]) for key in saved)) + " | "
    scan = window * 12 - 1000
    scan[..., :9, :9] += 1050
    if name == "text-detector":
        # On noise the detector finds no text, and all its probabilities are nearly zero.
        window = torch.tensor(
            np.asarray(render_page(), np.float32)[1000:1960, 400:1360] / 127.5 - 1
        )
        window = window.expand(1, 3, -1, -1).contiguous()
    cells = []
    for values in (window, scan)[: 1 if name == "text-detector" else 2]:
        with torch.inference_mode():
            f32_logits = networks.build_network(name)(values)
            f64_logits = convert_to_f64(networks.build_network(name))(values.double())
        cells.append(format_errors(name, values, f32_logits, f64_logits))
    return " | ".join(cells)


class ChunkedConv(torch.nn.Module):
    """A convolution that processes 8 input channels at a time.

    In f64, PyTorch unfolds the entire input first, which takes 29 GB for one nnU-Net layer.
    """

    def __init__(self, conv: torch.nn.Conv3d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        total = conv._conv_forward(x[:, :8], conv.weight[:, :8], conv.bias)
        for first in range(8, conv.in_channels, 8):
            channels = slice(first, first + 8)
            total += conv._conv_forward(x[:, channels], conv.weight[:, channels], None)
        return total


def convert_to_f64(network: torch.nn.Module) -> torch.nn.Module:
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, torch.nn.Conv3d) and child.groups == 1:
                setattr(module, name, ChunkedConv(child))
    return network.double()


def main() -> None:
    if sys.argv[1] == "avx2" and not AVX2_ENVIRONMENT.items() <= os.environ.items():
        # The libraries read these variables at import time, so restart the process.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2_ENVIRONMENT)
    avx2_peers = ["OpenVINO f32", "PyTorch"]
    modes: dict[str, tuple[Callable[[str, Tensor], str], list[str]]] = {
        "speed": (partial(measure_speed, list(PEERS)), ["slabwise", *PEERS]),
        "avx2": (partial(measure_speed, avx2_peers), ["slabwise", *avx2_peers]),
        "accuracy": (measure_accuracy, ["Noise", "Raw Hounsfield values"]),
    }
    measure, columns = modes[sys.argv[1]]
    DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    print(f"| Network | Window | {' | '.join(columns)} |\n{'|---' * (2 + len(columns))}|")
    shapes = {name: shape for name, (_, shape) in networks.NETWORKS.items()}
    shapes |= {
        name: shape for name, shape in PADDLE_WINDOWS.items() if get_onnx_path(name).exists()
    }
    for name in sys.argv[2:] or shapes:
        shape = shapes[name]
        window = torch.randn(1, *shape, generator=torch.Generator().manual_seed(1))
        print(f"| {name} | {'×'.join(map(str, shape[1:]))} | {measure(name, window)} |", flush=True)


if __name__ == "__main__":
    main()
