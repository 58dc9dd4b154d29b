"""Runs the complete GPU check: python benches/gpu.py SLABWISE [cuda|cpu] [NETWORK...]

Runs `doctor`, compares labels with PyTorch, and times both. It works offline and requires only
PyTorch, onnx and NumPy. With `cpu`, it tests the script itself on small sizes without a GPU. It
uses GPU 0; utilization and memory figures are valid only if no other process uses that GPU.

If NETWORK is `all` or a list of names from networks.py, it checks and times one window of each
network instead. That mode requires the packages in requirements.txt.
"""

import csv
import importlib.util
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().with_name("peers")))

import gpu_peer
import numpy as np
import scans
import torch

BINARY = str(Path(sys.argv[1]).resolve())
DEVICE = sys.argv[2] if len(sys.argv) > 2 else "cuda"
ON_GPU = DEVICE == "cuda"
# Edge lengths in voxels.
CT_SIZE = 512 if ON_GPU else 128
UNET_WINDOW = 96 if ON_GPU else 48
NNUNET_WINDOW = 128 if ON_GPU else 64
# The number of nnU-Net windows along each axis of timed.nii.
WINDOWS_PER_AXIS = 4 if ON_GPU else 2
RECIPE_FLAGS = ["--clip", "-175,250", "--std", "250", "--device", DEVICE, "--overwrite"]
INFERENCE_STAGES = ["prepare", "network", "blend", "decide"]


class GpuSample(NamedTuple):
    """One reading from nvidia-smi."""

    timestamp: float
    utilization_percent: int
    used_mib: int


samples: list[GpuSample] = []


def start_gpu_monitor() -> subprocess.Popen[str]:
    query = "--query-gpu=utilization.gpu,memory.used --format=csv,noheader,nounits -i 0 -lms 50"
    child = subprocess.Popen(["nvidia-smi", *query.split()], stdout=subprocess.PIPE, text=True)

    def collect_samples() -> None:
        for utilization, used_mib in csv.reader(child.stdout or []):
            samples.append(GpuSample(time.perf_counter(), int(utilization), int(used_mib)))

    threading.Thread(target=collect_samples, daemon=True).start()
    return child


@dataclass
class ProcessMeasurement:
    seconds: float
    # slabwise only: the seconds from the first window to the last label.
    inference_seconds: float
    utilization: str
    memory: str


def measure_process(command: Sequence[str]) -> ProcessMeasurement:
    # Wait until nvidia-smi reports that the previous process has released its memory.
    time.sleep(0.5)
    baseline_mib = samples[-1].used_mib if samples else 0
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    lines = [(time.perf_counter(), line) for line in child.stderr or []]
    log = "".join(line for _, line in lines)
    print(log, end="", file=sys.stderr)
    if child.wait() != 0:
        sys.exit(f"failed: {' '.join(command)}")
    seconds = time.perf_counter() - start
    stages = {name: float(value) for name, value in re.findall(r"(\w+) ([\d.]+)[,)]", log)}
    inference_seconds = sum(stages.get(stage, 0) for stage in INFERENCE_STAGES)
    # slabwise prints its first line after loading the model, and then reads the image.
    inference_start = lines[0][0] + stages.get("read", 0) if lines else start
    utilizations = [
        percent
        for timestamp, percent, _ in samples
        if inference_start <= timestamp <= inference_start + inference_seconds
    ]
    used_mib = [mib - baseline_mib for timestamp, _, mib in samples if timestamp >= start]
    mean_utilization = f"{statistics.mean(utilizations):.0f}%" if utilizations else "not measured"
    return ProcessMeasurement(
        seconds,
        inference_seconds,
        mean_utilization,
        f"{max(used_mib)} MiB" if used_mib else "not measured",
    )


def measure_predict(scan: str, model: str, *flags: str) -> ProcessMeasurement:
    return measure_process(
        [BINARY, "predict", scan, "-m", f"{model}.onnx", "-o", "out.nii", *RECIPE_FLAGS, *flags]
    )


def write_inputs() -> None:
    scans.write_ct(Path(), CT_SIZE)
    ct = scans.read_nifti(Path("ct.nii.gz"))
    for name, windows_per_axis in [("small.nii", 2), ("timed.nii", WINDOWS_PER_AXIS)]:
        edge_length = NNUNET_WINDOW + (windows_per_axis - 1) * (NNUNET_WINDOW * 3 // 4)
        scans.write_nifti(
            Path(name), ct[(slice((CT_SIZE - edge_length) // 2, (CT_SIZE + edge_length) // 2),) * 3]
        )
    for name, window in [
        ("unet", UNET_WINDOW),
        ("nnunet-14", NNUNET_WINDOW),
        ("nnunet-118", NNUNET_WINDOW),
    ]:
        example = (torch.zeros(1, 1, window, window, window, device=DEVICE),)
        net = gpu_peer.build_network(name).to(DEVICE)
        torch.onnx.export(net, example, f"{name}.onnx", opset_version=17, dynamo=False)


def check_agreement() -> bool:
    """Compares labels with PyTorch in f32, and returns whether all precisions are within bounds.

    Random weights produce many near ties, so the f16 and bf16 bounds scale with the mismatch rate
    of PyTorch's own autocast.
    """
    all_passed = True
    for name, window in [("unet", UNET_WINDOW), ("nnunet-14", NNUNET_WINDOW)]:
        torch.backends.cudnn.allow_tf32 = False
        f32_labels, f16_labels = (
            gpu_peer.segment(name, Path("small.nii"), window, DEVICE, DEVICE, use_f16).cpu().numpy()
            for use_f16 in (False, True)
        )
        autocast_mismatch = (f16_labels != f32_labels).mean()
        print(
            f"{name}: labels that differ from PyTorch's in f32:"
            f" its autocast {autocast_mismatch:.3%}"
        )
        bounds = {
            "f32": 1e-3,
            "f16": 1e-3 + 2 * autocast_mismatch,
            "bf16": 1e-3 + 16 * autocast_mismatch,
        }
        for precision in bounds if ON_GPU else ["f32"]:
            measure_predict("small.nii", name, "--precision", precision)
            mismatch = (scans.read_nifti(Path("out.nii")) != f32_labels).mean()
            all_passed &= bool(mismatch <= bounds[precision])
            print(
                f"  ours in {precision}"
                f" {mismatch:.3%}{'' if mismatch <= bounds[precision] else ' FAILED'}"
            )
    return all_passed


def measure_torch_window(
    net: Callable[[torch.Tensor], torch.Tensor], window: torch.Tensor
) -> float:
    times = []
    with torch.inference_mode(), gpu_peer.autocast(DEVICE):
        for _ in range(13 if ON_GPU else 5):
            start = time.perf_counter()
            # item() synchronizes with the device.
            net(window)[(0,) * window.ndim].item()
            times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def measure_compiled_window(net: torch.nn.Module, window: torch.Tensor) -> float:
    """Converts `net` to channels-last in place, and times it with torch.compile."""
    layout = torch.channels_last_3d if window.ndim == 5 else torch.channels_last
    net.apply(lambda module: convert_weight(module, layout, window.ndim))
    return measure_torch_window(torch.compile(net), window.to(memory_format=layout))


def convert_weight(module: torch.nn.Module, layout: torch.memory_format, rank: int) -> None:
    """Module.to would also try to convert parameters of another rank, and fail."""
    for weight in module.parameters(recurse=False):
        if weight.ndim == rank:
            weight.data = weight.data.to(memory_format=layout)


def profile_window(image: str, model: str, *flags: str) -> float:
    """Returns the device time of one window in seconds, and prints the layer profile to stderr."""
    command = [BINARY, "predict", image, "-m", f"{model}.onnx", "--profile", "--quiet", *flags]
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(table, file=sys.stderr)
    return float(re.findall(r"one window +([\d.]+)", table)[0]) / 1e3


def check_networks(names: list[str]) -> bool:
    """Times one window of each network, and checks its labels as `check_agreement` does."""
    import networks

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    all_passed = True
    for name in networks.NETWORKS if names == ["all"] else names:
        networks.export_onnx(name, Path())
        shape, net = networks.NETWORKS[name][1], networks.build_network(name).to(DEVICE)
        window = torch.randn(1, *shape, generator=torch.Generator().manual_seed(1))
        np.save("window.npy", window[0].squeeze(0).numpy())
        flags = ["--window", ",".join(map(str, shape[1:])), "--device", DEVICE, "--overwrite"]
        slabwise_seconds = profile_window("window.npy", name, "-o", "out.npy", *flags)
        window = window.to(DEVICE)
        labels = []
        for use_f16 in (False, True):
            with torch.inference_mode(), gpu_peer.autocast(DEVICE, use_f16):
                logits = net(window)[0]
            labels.append((logits.argmax(0) if len(logits) > 1 else logits[0] > 0.5).cpu().numpy())
        mismatch, autocast_mismatch = (
            (actual != labels[0]).mean() for actual in (np.load("out.npy"), labels[1])
        )
        agrees = bool(mismatch <= 1e-3 + 2 * autocast_mismatch)
        torch_seconds = measure_torch_window(net, window)
        compiled_seconds = measure_compiled_window(net, window)
        all_passed &= agrees
        print(
            f"{name}: ours {1e3 * slabwise_seconds:.2f} ms, autocast {1e3 * torch_seconds:.2f} ms,"
            f" compiled {1e3 * compiled_seconds:.2f} ms"
            f" ({min(torch_seconds, compiled_seconds) / slabwise_seconds:.1f}×);"
            f" labels that differ from f32: ours {mismatch:.3%},"
            f" autocast {autocast_mismatch:.3%}{'' if agrees else ' FAILED'}"
        )
    return all_passed


def time_startup() -> None:
    scans.write_nifti(Path("tiny.nii"), scans.read_nifti(Path("small.nii"))[:32, :32, :32])
    print(
        "nnU-Net 3D, a tiny scan, whole process:"
        f" {measure_predict('tiny.nii', 'nnunet-14').seconds:.2f} s"
    )


def time_windows() -> None:
    """Times one window. slabwise's time includes copies and blending; PyTorch's does not."""
    slabwise_seconds = (
        measure_predict("timed.nii", "nnunet-14").inference_seconds / WINDOWS_PER_AXIS**3
    )
    compute_seconds = profile_window(
        "small.nii", "nnunet-14", "-o", "out.nii", "--dry-run", *RECIPE_FLAGS
    )
    print(
        f"nnU-Net 3D, per window: ours {1e3 * slabwise_seconds:.1f} ms,"
        f" {1e3 * compute_seconds:.1f} ms of it computing"
    )
    torch.backends.cudnn.benchmark = True
    net = gpu_peer.build_network("nnunet-14").to(DEVICE)
    window = torch.randn(1, 1, NNUNET_WINDOW, NNUNET_WINDOW, NNUNET_WINDOW, device=DEVICE)
    torch_seconds = measure_torch_window(net, window)
    print(
        f"  PyTorch, autocast: {1e3 * torch_seconds:.1f} ms,"
        f" {torch_seconds / slabwise_seconds:.1f}× ours (target 2×)"
    )
    torch_seconds = measure_compiled_window(net, window)
    print(
        f"  channels last, compiled: {1e3 * torch_seconds:.1f} ms,"
        f" {torch_seconds / slabwise_seconds:.1f}× ours (target 2×)"
    )


def time_mirroring() -> None:
    for classes in (14, 118):
        flags = (f"nnunet-{classes}", "--mirror", "--max-vram", "2G")
        if ON_GPU:
            measure_predict("small.nii", *flags)
        measurement = measure_predict("timed.nii", *flags)
        seconds_per_view = measurement.inference_seconds / (8 * WINDOWS_PER_AXIS**3)
        print(
            f"nnU-Net 3D, mirrored, {classes} classes: {1e3 * seconds_per_view:.1f} ms a view,"
            f" GPU utilization {measurement.utilization} (target 90%),"
            f" device memory {measurement.memory} (limit 2048)"
        )


def time_validate() -> None:
    command = [
        BINARY,
        "validate",
        "ct.nii.gz",
        "--labels",
        "truth.nii.gz",
        "-m",
        "unet.onnx",
        "-o",
        ".",
    ]
    measurement = measure_process([*command, *RECIPE_FLAGS])
    print(
        f"validate, whole process: ours {measurement.seconds:.1f} s,"
        f" device memory {measurement.memory}"
    )
    with open("scores.csv") as scores:
        dice = np.array([float(row["dice"] or "nan") for row in csv.DictReader(scores)])
    for location, accumulator_device, target in [("host", "cpu", 5), ("device", DEVICE, 2)]:
        peer = measure_process(
            [sys.executable, gpu_peer.__file__, ".", str(UNET_WINDOW), DEVICE, accumulator_device]
        )
        print(
            f"  PyTorch, blending on the {location}: {peer.seconds:.1f} s,"
            f" {peer.seconds / measurement.seconds:.1f}× ours (target {target}×),"
            f" device memory {peer.memory},"
            f" Dice within {np.nanmax(np.abs(dice - np.loadtxt('dice.txt'))):.0e}"
        )


def check_python() -> bool:
    """Checks the Python package with a torch module, which transfers through pinned buffers."""
    if importlib.util.find_spec("slabwise") is None:
        print("Python: skipped, since the package is not installed")
        return True
    import slabwise

    def load_image(name: str) -> torch.Tensor:
        return torch.tensor(scans.read_nifti(Path(name))).clamp(-175, 250).contiguous()[None] / 250

    net = gpu_peer.build_network("unet").to(DEVICE)
    small = load_image("small.nii")
    all_passed = True
    torch.backends.cudnn.benchmark = False
    for use_f16 in (False, True):
        expected = gpu_peer.segment(
            "unet", Path("small.nii"), UNET_WINDOW, DEVICE, DEVICE, use_f16
        ).cpu()
        with gpu_peer.autocast(DEVICE, use_f16):
            labels = slabwise.segment(small, net, UNET_WINDOW)
            inferer = slabwise.SlidingWindowInferer(UNET_WINDOW, 4, mode="gaussian", device="cpu")
            inferer_labels = inferer(small[None].to(DEVICE), net)[0].max(0).indices
        mismatches = [
            float((actual != expected).float().mean()) for actual in (labels, inferer_labels)
        ]
        all_passed &= max(mismatches) <= 1e-3
        print(
            f"Python, {'autocast' if use_f16 else 'f32'}:"
            " labels that differ from PyTorch's: segment"
            f" {mismatches[0]:.3%},"
            f" the inferer {mismatches[1]:.3%}{'' if all_passed else ' FAILED'}"
        )

    def print_timing(name: str, operation: Callable[[], torch.Tensor]) -> None:
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        with gpu_peer.autocast(DEVICE):
            operation().cpu()
        memory = f", {torch.cuda.max_memory_allocated() >> 20} MiB of tensors" if ON_GPU else ""
        print(f"  {name}: {time.perf_counter() - start:.1f} s{memory}")

    scan = Path("ct.nii.gz")
    print_timing(
        "segment, small",
        lambda: slabwise.segment(load_image("small.nii"), net, UNET_WINDOW),
    )
    print_timing(
        "segment, the CT",
        lambda: slabwise.segment(load_image(scan.name), net, UNET_WINDOW),
    )
    print_timing(
        "PyTorch, on the host",
        lambda: gpu_peer.segment("unet", scan, UNET_WINDOW, DEVICE, "cpu", True),
    )
    print_timing(
        "on the device", lambda: gpu_peer.segment("unet", scan, UNET_WINDOW, DEVICE, DEVICE, True)
    )
    return all_passed


def main() -> bool:
    if subprocess.run([BINARY, "doctor"], check=False).returncode != 0:
        return False
    if sys.argv[3:]:
        return check_networks(sys.argv[3:])
    write_inputs()
    # This also fills slabwise's disk cache, so the timings below are for a warm cache.
    all_passed = check_agreement()
    time_startup()
    time_validate()
    time_mirroring()
    all_passed &= check_python()
    time_windows()
    return all_passed


if __name__ == "__main__":
    monitor = start_gpu_monitor() if ON_GPU else None
    try:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            sys.exit(not main())
    finally:
        if monitor:
            monitor.terminate()
