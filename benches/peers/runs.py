"""Measures memory budgets and directory runs: python benches/peers/runs.py [budgets] [directories]

`budgets` compares the estimates of --dry-run with real runs. `directories` times directories of
many cases. Both require the inputs that benches/peers/jobs.py creates.
"""

import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from jobs import (
    COMMANDS,
    DATA_DIRECTORY,
    SCRIPT_DIRECTORY,
    SLABWISE,
    build_release,
    measure_process,
)
from PIL import Image

PREDICT_COMMAND = "predict ct.nii.gz -m unet.onnx --clip -175,250 --std 250 -o budget.nii.gz"
BUDGETS = [
    (PREDICT_COMMAND, None),
    (PREDICT_COMMAND, "1G"),
    (PREDICT_COMMAND, "768M"),
    (COMMANDS["validate"].replace("-o .", "-o budget"), None),
    (COMMANDS["photo"], None),
    (COMMANDS["nnunet"], None),
]
SAMPLES_DIRECTORY = SCRIPT_DIRECTORY.parents[1] / "samples"


def capture_output(arguments: list[str]) -> str:
    command: list[str | Path] = [SLABWISE, *arguments, "--device", "cpu"]
    process = subprocess.run(
        command, cwd=DATA_DIRECTORY, capture_output=True, text=True, check=True
    )
    return process.stdout + process.stderr


def parse_last_number(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text)[-1])


def measure_budgets() -> None:
    print(
        "| Command | Budget | Windows | Estimate | Measured | Time estimate | Measured | Labels |"
    )
    print("|---" * 8 + "|")
    for command, budget in BUDGETS:
        arguments = [*command.split(), "--overwrite", *(["--max-memory", budget] if budget else [])]
        estimate = capture_output([*arguments, "--dry-run"])
        seconds, memory = measure_process([SLABWISE, *arguments, "--device", "cpu", "--quiet"])
        labels = (
            (DATA_DIRECTORY / "budget.nii.gz").read_bytes() if command == PREDICT_COMMAND else b""
        )
        cells = [
            " ".join(arguments[:4]),
            budget or "",
            f"{parse_last_number(r'with ([0-9]+) window', estimate):.0f}",
            f"{parse_last_number(r'peak memory ([0-9]+)', estimate):.0f} MiB",
            f"{memory * 1024:.0f} MiB",
            re.findall("about (.*)", estimate)[0],
            f"{seconds:.0f} seconds",
            hashlib.sha256(labels).hexdigest()[:8] if labels else "",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def write_cases(directory: Path, count: int) -> None:
    """Writes `count` copies of the sample CT, or 256² crops of the sample photograph."""
    directory.mkdir()
    retina, rng = Image.open(SAMPLES_DIRECTORY / "retina.jpg"), np.random.default_rng(0)
    for index in range(count):
        if "scans" in directory.name:
            shutil.copy(SAMPLES_DIRECTORY / "phantom.nii.gz", directory / f"{index:05}.nii.gz")
        else:
            x, y = rng.integers(0, 1100, 2).tolist()
            retina.crop((x, y, x + 256, y + 256)).save(directory / f"{index:05}.jpg", quality=92)


def measure_directory_runs() -> None:
    print("| Cases | Time | The network's | Ratio | Peak memory | Resuming |\n" + "|---" * 6 + "|")
    for kind, counts, model in [
        ("scans", (100, 1000), "-m ct-tissue"),
        ("pictures", (1000, 10_000), "-m retina-vessels --scale 1 --window 256"),
    ]:
        for count in counts:
            name = f"{count}-{kind}"
            if not (DATA_DIRECTORY / name).exists():
                write_cases(DATA_DIRECTORY / name, count)
            shutil.rmtree(DATA_DIRECTORY / "many", ignore_errors=True)
            first_log, resume_log = (
                capture_output(f"predict {name} -o many {model}".split()) for _ in range(2)
            )
            wall_seconds, resume_seconds = (
                parse_last_number(r"in ([0-9.]+) s \(", log) for log in (first_log, resume_log)
            )
            network_seconds, peak_mib = (
                parse_last_number(r"network ([0-9.]+)", first_log),
                parse_last_number(r"memory ([0-9]+)", first_log),
            )
            figures = (
                f"{wall_seconds:.1f} s | {network_seconds:.1f} s"
                f" | {wall_seconds / network_seconds:.2f} | {peak_mib:.0f} MiB"
            )
            print(f"| {count} {kind} | {figures} | {resume_seconds:.2f} s |", flush=True)
            print(first_log.splitlines()[-1], file=sys.stderr)


if __name__ == "__main__":
    build_release()
    for part in sys.argv[1:] or ["budgets", "directories"]:
        {"budgets": measure_budgets, "directories": measure_directory_runs}[part]()
