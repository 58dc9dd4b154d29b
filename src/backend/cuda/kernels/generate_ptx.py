"""Compiles the kernels to kernels.ptx.zst: python generate_ptx.py [--check]

It requires the packages in requirements.txt, and no GPU. The file contains one PTX module for each
target and precision, separated by NUL bytes.

It then runs ptxas for each supported architecture, and fails if a convolution spills registers or
if its `wgmma` instructions are serialized. With --check, it only fails if the file differs from
what the source compiles to.
"""

import ctypes
import importlib.metadata
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import zstandard

DIRECTORY = Path(__file__).resolve().parent
OUTPUT_PATH = DIRECTORY / "kernels.ptx.zst"


class Module(NamedTuple):
    target: str
    precision: str
    # The architectures of the GPUs that load this module.
    architectures: tuple[str, ...]


AMPERE_AND_LATER = ("80", "86", "90", "120")
MODULES = [
    Module("90a", "f16", ("90a",)),
    Module("90a", "bf16", ("90a",)),
    Module("80", "f16", AMPERE_AND_LATER),
    Module("80", "bf16", AMPERE_AND_LATER),
    Module("80", "f32", AMPERE_AND_LATER),
    Module("75", "f16", ("75",)),
    Module("75", "f32", ("75",)),
]


def find_package_file(package: str, pattern: str) -> str:
    files = importlib.metadata.files(package) or []
    return next(str(file.locate()) for file in files if file.match(pattern))


def compile_module(module: Module) -> bytes:
    ctypes.CDLL(find_package_file("nvidia-cuda-nvrtc-cu12", "libnvrtc-builtins.so.*"))
    nvrtc = ctypes.CDLL(find_package_file("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.*"))
    program = ctypes.c_void_p()
    source = (DIRECTORY / "kernels.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    options = [
        f"--gpu-architecture=compute_{module.target}",
        f"--define-macro=WITH_{module.precision}",
        f"--include-path={DIRECTORY}",
        "--std=c++17",
        "--device-as-default-execution-space",
    ]
    arguments = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), arguments)

    def read_output(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, text)
        return text.value

    if status != 0:
        raise RuntimeError(f"{module} does not compile:\n{read_output('ProgramLog').decode()}")
    # NVRTC adds unused constants whose names contain a hash of the compilation.
    return re.sub(rb"(?m)^\.global .*_INTERNAL_.*\n", b"", read_output("PTX"))


def assemble_module(ptx: bytes, architecture: str) -> list[str]:
    """Returns the problems that ptxas reports."""
    ptxas = find_package_file("nvidia-cuda-nvcc", "bin/ptxas")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernels.ptx").write_bytes(ptx)
        command = [ptxas, "--verbose", f"--gpu-name=sm_{architecture}", "kernels.ptx"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        return [result.stderr]
    spills = re.findall(
        r"properties for (Convolution\w+)\s.*?(\d+) bytes spill stores", result.stderr
    )
    return re.findall(r"Potential Performance Loss.*", result.stderr) + [
        f"{kernel} spills {byte_count} bytes on sm_{architecture}"
        for kernel, byte_count in spills
        if int(byte_count) > 0
    ]


def main() -> list[str]:
    """Returns the problems that were found."""
    if sys.argv[1:] not in ([], ["--check"]):
        return [__doc__]
    with ProcessPoolExecutor() as pool:
        modules = list(pool.map(compile_module, MODULES))
        contents = b"\0".join(modules)
        if sys.argv[1:]:
            is_current = contents == zstandard.decompress(OUTPUT_PATH.read_bytes())
            return [] if is_current else [f"{OUTPUT_PATH} is out of date; run {__file__}"]
        OUTPUT_PATH.write_bytes(zstandard.compress(contents, level=19))
        reports = [
            pool.submit(assemble_module, ptx, architecture)
            for module, ptx in zip(MODULES, modules, strict=True)
            for architecture in module.architectures
        ]
        return [problem for report in reports for problem in report.result()]


if __name__ == "__main__":
    sys.exit("\n".join(main()) or None)
