"""Synthetic CT volumes, and a minimal NIfTI reader and writer. Requires only NumPy."""

import gzip
import struct
from pathlib import Path

import numpy as np

SAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "samples"
NIFTI_DATA_TYPES = {2: np.uint8, 4: np.int16}
SPACING = (0.72, 0.72, 0.7)


def write_nifti(path: Path, values: np.ndarray) -> None:
    """Writes `values`, whose axes are x, y, z, as a NIfTI-1 file."""
    header = bytearray(352)
    code = next(code for code, dtype in NIFTI_DATA_TYPES.items() if values.dtype == dtype)
    struct.pack_into("<i", header, 0, 348)
    struct.pack_into("<8h", header, 40, 3, *values.shape, 1, 1, 1, 1)
    struct.pack_into("<3h4f", header, 70, code, 8 * values.itemsize, 0, 1, *SPACING)
    struct.pack_into("<f", header, 108, len(header))
    struct.pack_into("<h", header, 254, 1)
    struct.pack_into("<12f", header, 280, *np.diag([*SPACING, 1])[:3].flat)
    header[344:348] = b"n+1\0"
    data = bytes(header) + values.tobytes("F")
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)


def read_nifti(path: Path) -> np.ndarray:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape, (code,) = struct.unpack_from("<3h", data, 42), struct.unpack_from("<h", data, 70)
    return np.frombuffer(data, NIFTI_DATA_TYPES[code], offset=352).reshape(shape, order="F")


def create_grid(size: int) -> tuple[np.ndarray, ...]:
    return np.meshgrid(*[np.linspace(-1, 1, size)] * 3, indexing="ij", sparse=True)


def create_ellipsoids(rng: np.random.Generator, count: int, size: int = 512) -> np.ndarray:
    """Returns a label map of `count` ellipsoids, scaled to keep their total volume constant."""
    (x, y, z), labels = create_grid(size), np.zeros((size,) * 3, np.uint8)
    for label in range(1, count + 1):
        cx, cy, cz = rng.uniform(-0.45, 0.45, 3)
        rx, ry, rz = rng.uniform(0.08, 0.3, 3) * (13 / count) ** (1 / 3)
        labels[((x - cx) / rx) ** 2 + ((y - cy) / ry) ** 2 < 1 - ((z - cz) / rz) ** 2] = label
    return labels


def write_pairs(directory: Path, name: str, count: int) -> None:
    """Writes a ground truth with `count` organs and a shifted copy as its prediction.

    The `-specks` pair also has 100,000 randomly labeled voxels in the prediction.
    """
    rng = np.random.default_rng(0)
    ground_truth = create_ellipsoids(rng, count)
    predicted = np.roll(ground_truth, (2, -1, 3), (0, 1, 2))
    for job in (name, f"{name}-specks"):
        write_nifti(directory / f"{job}-truth.nii.gz", ground_truth)
        write_nifti(directory / f"{job}-predicted.nii.gz", predicted)
        predicted.flat[rng.integers(ground_truth.size, size=10**5)] = (
            rng.integers(count, size=10**5) + 1
        )


def write_ct(directory: Path, size: int = 512) -> None:
    """Writes ct.nii.gz and truth.nii.gz: a torso with 13 ellipsoid organs and 12 HU of noise."""
    rng = np.random.default_rng(0)
    (x, y, _), labels = create_grid(size), create_ellipsoids(rng, 13, size)
    organ_intensities = rng.uniform(20, 300, 14).astype(np.float32)
    torso = np.where((x / 0.9) ** 2 + (y / 0.75) ** 2 < 1, np.float32(-80), np.float32(-1000))
    values = np.where(labels > 0, organ_intensities[labels], torso)
    values += 12 * rng.standard_normal(labels.shape, np.float32)
    write_nifti(directory / "truth.nii.gz", labels)
    write_nifti(directory / "ct.nii.gz", values.astype(np.int16))
