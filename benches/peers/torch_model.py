"""Compares slabwise and MONAI on one torch module: python benches/peers/torch_model.py [JOB...]

Requires the installed slabwise package. Each tool maps a tensor to labels. For the large image,
each tool runs in a separate process.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gpu_peer
import numpy as np
import torch
from torch import Tensor


class Job(NamedTuple):
    image_size: int
    window_size: int
    run_count: int


DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "target" / "bench"
JOBS = {"small": Job(64, 64, 60), "odd": Job(200, 80, 3), "large": Job(512, 96, 1)}
TOOLS = ("MONAI", "segment", "sliding_window_inference")


def create_segmenter(
    tool: str, window: int, net: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    if tool == "MONAI":
        from monai.inferers import sliding_window_inference
    else:
        from slabwise import segment, sliding_window_inference  # type: ignore[no-redef]
    if tool == "segment":
        return lambda image: segment(image, net, window)

    def segment_via_logits(image: Tensor) -> Tensor:
        logits = sliding_window_inference(image[None], window, 1, net, 0.25, "gaussian")
        return logits[0].argmax(0).to(torch.uint8)

    return segment_via_logits


def run_job(job: str, tools: list[str]) -> None:
    """Alternates between `tools`, so that machine drift and allocator state affect all equally."""
    image_size, window, run_count = JOBS[job]
    net = gpu_peer.build_network("unet")
    network_seconds = [0.0]

    def run_timed_network(windows: Tensor) -> Tensor:
        start = time.perf_counter()
        logits = net(windows)
        network_seconds[0] += time.perf_counter() - start
        return logits

    image = torch.randn(1, image_size, image_size, image_size)
    segmenters = [create_segmenter(tool, window, run_timed_network) for tool in tools]
    times, labels = np.zeros((len(tools), run_count, 2)), {}
    for run_index, tool_index in np.ndindex(run_count, len(tools)):
        network_seconds[0], start = 0.0, time.perf_counter()
        with torch.no_grad():
            labels[tools[tool_index]] = segmenters[tool_index](image)
        total_seconds = time.perf_counter() - start
        times[tool_index, run_index] = total_seconds, total_seconds - network_seconds[0]
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    memory = f"{peak_gib:.2f} GiB" if len(tools) == 1 else ""
    for tool, (total_seconds, overhead_seconds) in zip(tools, np.median(times, 1)):
        np.save(DATA_DIRECTORY / f"torch-{tool}.npy", labels[tool].numpy())
        equal = (labels[tool].numpy() == np.load(DATA_DIRECTORY / "torch-MONAI.npy")).mean()
        print(
            f"| {image_size}³ | {tool} | {total_seconds:.3f} s"
            f" | {overhead_seconds:.3f} s | {memory} | {equal:.4%} |"
        )


if __name__ == "__main__":
    if sys.argv[-1] in TOOLS:
        run_job(sys.argv[1], sys.argv[2:])
    else:
        DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
        print("| Image | Tool | Time | Outside the network | Peak memory | Labels as MONAI's |")
        print("|---" * 6 + "|", flush=True)
        for job in sys.argv[1:] or JOBS:
            for tools in [[tool] for tool in TOOLS] if job == "large" else [list(TOOLS)]:
                subprocess.run([sys.executable, __file__, job, *tools], check=True)
