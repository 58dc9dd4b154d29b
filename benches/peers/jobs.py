"""Times complete processes, from file to result, against peers.

Usage: python benches/peers/jobs.py [JOB...]

A child process inherits its parent's peak resident memory, so this script does all memory-intensive
work in child processes.
"""

import csv
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import scans
from PIL import Image

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
DATA_DIRECTORY = SCRIPT_DIRECTORY.parents[1] / "target" / "bench"
SLABWISE = SCRIPT_DIRECTORY.parents[1] / "target" / "release" / "slabwise"
# The model directory and input scan of each job whose peer is nnU-Net.
NNUNET_JOBS = {name: (name, "ct.nii.gz") for name in ("nnunet", "nnunet-118", "nnunet-118-random")}
NNUNET_JOBS |= {
    "ensemble": ("ensemble", "../../samples/phantom.nii.gz"),
    "tiny": ("nnunet", "tiny.nii.gz"),
}
COMMANDS = {
    "validate": "validate ct.nii.gz --labels truth.nii.gz -m unet.onnx -o ."
    " --clip -175,250 --std 250",
    "small": "predict ../../samples/phantom.nii.gz -m unet.onnx -o small-slabwise.nii.gz"
    " --spacing 2 --clip -175,250 --std 250",
    "photo": "predict photo.jpg -m nnunet-2d.onnx --std 255 -o photo-slabwise.png",
    "page": "predict page.png -m text-detector.onnx --window 960 --mean 127.5 --std 127.5"
    " --threshold 0.3 -o page-slabwise.png",
}
COMMANDS |= {
    job: f"predict {scan} -m {model} -o {job}-slabwise.nii.gz"
    + ("" if job == "ensemble" else " --no-mirror")
    for job, (model, scan) in NNUNET_JOBS.items()
}
COMMANDS["tissue"] = "predict ct.nii.gz -m ct-tissue -o tissue-slabwise.nii.gz"
COMMANDS |= {
    job: f"score {job}-predicted.nii.gz {job}-truth.nii.gz -o {job} --metrics dice,hd95,nsd"
    " --nsd-tolerance 2"
    for job in ("score", "score-118", "score-specks", "score-118-specks")
}


class Measurement(NamedTuple):
    seconds: float
    peak_gib: float


@cache
def get_openvino_precisions() -> tuple[str, ...]:
    """Returns the precisions that OpenVINO supports on this CPU. Others fall back to f32."""
    query = (
        "import openvino; print(openvino.Core().get_property('CPU', 'OPTIMIZATION_CAPABILITIES'))"
    )
    if "BF16" in subprocess.check_output([sys.executable, "-c", query], text=True):
        return "f32", "bf16"
    print("OpenVINO bf16 is skipped: this processor lacks it", file=sys.stderr)
    return ("f32",)


def list_peers(job: str) -> dict[str, str]:
    if job.startswith("score"):
        return {"monai": "MONAI", "deepmind": "surface-distance"} if job == "score" else {}
    # With 118 classes, nnU-Net's resampled logits alone take 30 GiB.
    if "118" in job or job == "tissue":
        return {}
    default_tool = "nnU-Net" if job in NNUNET_JOBS else "MONAI"
    openvino_tools = {
        precision: f"{default_tool} on OpenVINO {precision}"
        for precision in get_openvino_precisions()
    }
    if job == "page":
        return {"f32": openvino_tools["f32"]}
    return {"torch": default_tool} | ({} if job in ("small", "tiny") else openvino_tools)


def list_api_commands(job: str) -> dict[str, list[str | Path]]:
    """Returns the commands that run `job` through the Rust and Python APIs, if it has no flags."""
    if job not in ("ensemble", "tissue"):
        return {}
    _, scan, _, model, *_ = COMMANDS[job].split()
    call = f"slabwise.predict({scan!r}, '{job}-Python.nii.gz', {model!r}, **options)"
    options = "options = dict(device='cpu', overwrite=True, quiet=True)"
    return {
        "Rust": [SLABWISE.parent / "examples" / "segment", model, scan, f"{job}-Rust.nii.gz"],
        "Python": [sys.executable, "-c", f"import slabwise; {options}; {call}"],
    }


def build_release() -> None:
    subprocess.run(
        ["cargo", "build", "--release", "--bins", "--examples"], cwd=SCRIPT_DIRECTORY, check=True
    )


def precompile_peers() -> None:
    """Caches the peers' bytecode. Otherwise each run spends about 20 s compiling it."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    modules = "peer, peer_scores, openvino, nnunetv2.inference.predict_from_raw_data"
    subprocess.run([sys.executable, "-c", f"import {modules}"], cwd=SCRIPT_DIRECTORY, check=True)


def measure_process(command: Sequence[str | Path], log: IO[str] | None = None) -> Measurement:
    """Runs `command` and returns its wall time and peak resident memory."""
    start = time.perf_counter()
    child = subprocess.Popen(command, cwd=DATA_DIRECTORY, stdout=subprocess.DEVNULL, stderr=log)
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"failed: {command}")
    units_per_gib = 2 ** (30 if sys.platform == "darwin" else 20)
    return Measurement(time.perf_counter() - start, usage.ru_maxrss / units_per_gib)


def measure_slabwise(job: str) -> tuple[float, str]:
    """Runs `job` with slabwise, and returns its time in seconds and its table cells."""
    flags = ["--overwrite"] + ([] if job.startswith("score") else ["--device", "cpu"])
    with (DATA_DIRECTORY / f"{job}.log").open("w+") as log:
        seconds, memory = measure_process([SLABWISE, *COMMANDS[job].split(), *flags], log)
        log.seek(0)
        startup_seconds = re.findall(r"(?:load|read|prepare) ([\d.]+)", log.read())
    note = f"{sum(map(float, startup_seconds)):.2f} s to the first window" if job == "tiny" else ""
    return seconds, f"{seconds:.2f} s | {memory:.2f} GiB | | {note}"


def read_labels(job: str, tool: str) -> np.ndarray:
    if job in ("photo", "page"):
        return np.asarray(Image.open(DATA_DIRECTORY / f"{job}-{tool}.png"))
    return scans.read_nifti(DATA_DIRECTORY / f"{job}-{tool}.nii.gz")


def compare_scores(job: str, engine: str) -> str:
    """Describes the difference between the scores of `engine` and slabwise with its convention."""
    arguments = [*COMMANDS[job].split(), "--overwrite", "--convention", engine]
    seconds, memory = measure_process([SLABWISE, *arguments])
    with (DATA_DIRECTORY / job / "scores.csv").open() as scores:
        rows = [row for row in csv.DictReader(scores) if row["label"] != "0"]
    actual = np.array([[float(row[key]) for key in ("dice", "hd95", "nsd")] for row in rows])
    error = np.abs(actual / np.loadtxt(DATA_DIRECTORY / f"{job}-{engine}.txt") - 1).max()
    return f"Within {error:.0e} under its convention, in {seconds:.2f} s and {memory:.2f} GiB"


def compare_results(job: str, engine: str) -> str:
    if job.startswith("score"):
        return compare_scores(job, engine)
    if job != "validate":
        actual, expected = (read_labels(job, name) for name in ("slabwise", engine))
        return f"{(actual == expected).mean():.3%} of labels equal"
    with (DATA_DIRECTORY / "scores.csv").open() as scores:
        dice = np.array([float(row["dice"]) for row in csv.DictReader(scores)])
    return (
        f"Dice within {np.abs(dice - np.loadtxt(DATA_DIRECTORY / f'dice-{engine}.txt')).max():.0e}"
    )


def main() -> None:
    build_release()
    precompile_peers()
    subprocess.run([sys.executable, SCRIPT_DIRECTORY / "inputs.py", DATA_DIRECTORY], check=True)
    print("| Job | Tool | Time | Peak memory | Time / ours | Against ours |")
    print("|---" * 6 + "|")
    for job in sys.argv[1:] or COMMANDS:
        slabwise_seconds, cells = measure_slabwise(job)
        print(f"| {job} | slabwise | {cells} |", flush=True)
        peer_script = SCRIPT_DIRECTORY / (
            "peer_scores.py" if job.startswith("score") else "peer.py"
        )
        comparisons = [
            (name, f"slabwise from {name}", command)
            for name, command in list_api_commands(job).items()
        ]
        for engine, tool in list_peers(job).items():
            comparisons.append(
                (engine, tool, [sys.executable, peer_script, job, engine, DATA_DIRECTORY])
            )
        for engine, tool, command in comparisons:
            seconds, memory = measure_process(command)
            figures = f"{seconds:.1f} s | {memory:.2f} GiB | {seconds / slabwise_seconds:.1f}×"
            with ProcessPoolExecutor(1) as child:
                comparison = child.submit(compare_results, job, engine).result()
            print(f"| {job} | {tool} | {figures} | {comparison} |", flush=True)


if __name__ == "__main__":
    main()
