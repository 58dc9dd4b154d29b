"""Segments images larger than 2 GiB with a threshold model: python benches/peers/large.py [JOB...]

The inputs take 7 GiB on disk. Every tile contains a bright sphere, against which the labels are
checked.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from jobs import DATA_DIRECTORY, SCRIPT_DIRECTORY, SLABWISE, build_release, measure_process

THRESHOLD_MODELS = SCRIPT_DIRECTORY.parents[1] / "tests" / "data" / "probes"
IMAGE_SIZE, VOLUME_SHAPE = 40_000, (2048, 1024, 1024)
MODEL_FLAGS_2D = ["-m", f"{THRESHOLD_MODELS}/above-100-2d.onnx", "--window", "512"]
MODEL_FLAGS_3D = ["-m", f"{THRESHOLD_MODELS}/above-100-3d.onnx", "--window", "96"]
JOBS = {
    "tiff": ("large.tif", "large-labels.tif", MODEL_FLAGS_2D),
    "tiff-zarr": ("large.tif", "large-2d-labels.zarr", MODEL_FLAGS_2D),
    "zarr": ("large.zarr", "large-labels.zarr", MODEL_FLAGS_3D),
    "nifti": ("large.nii", "large-labels.nii.gz", MODEL_FLAGS_3D),
}


def create_tile(shape: tuple[int, ...]) -> np.ndarray:
    """Returns a tile of noise below 100 that contains a sphere of values above 100."""
    grid = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in shape)]
    noise = np.random.default_rng(0).integers(0, 8, shape)
    return noise + 150 * (sum(coordinates**2 for coordinates in grid) < 0.5)


def create_slab() -> np.ndarray:
    return np.tile(create_tile((64, 256, 256)), (1, 4, 4)).astype("i2")


def write_input(path: Path) -> None:
    import nibabel
    import tifffile
    import zarr

    if path.suffix == ".tif":
        block = create_tile((512, 512)).astype("u1")
        tiles = (block for _ in range(79 * 79))
        options = {"tile": (512, 512), "compression": "zlib", "bigtiff": True}
        tifffile.imwrite(path, tiles, shape=(IMAGE_SIZE, IMAGE_SIZE), dtype="u1", **options)
    elif path.suffix == ".zarr":
        array, block = (
            zarr.create_array(path, shape=VOLUME_SHAPE, dtype="i2", chunks=(64, 256, 256)),
            create_slab(),
        )
        for start in range(0, VOLUME_SHAPE[0], 64):
            array[start : start + 64] = block
    else:
        header = nibabel.Nifti1Header()
        header.set_data_shape(VOLUME_SHAPE[::-1]), header.set_data_dtype("i2")
        with path.open("wb") as file:
            header.write_to(file)
            file.writelines([create_slab().tobytes()] * (VOLUME_SHAPE[0] // 64))


def check_labels(path: Path) -> None:
    """Checks the last slices or rows of the labels at `path`, read with a third-party library."""
    import nibabel
    import tifffile
    import zarr

    if path.suffix == ".gz":
        actual = nibabel.load(path).dataobj[..., -64:].T
    elif path.suffix == ".tif":
        actual = tifffile.imread(path)[-576:-64]
    else:
        array = zarr.open_array(path / "0")
        actual = array[-64:] if array.ndim == 3 else array[-576:-64]
    expected = (
        create_slab() if actual.ndim == 3 else np.tile(create_tile((512, 512)), 79)[:, :IMAGE_SIZE]
    )
    assert np.array_equal(actual, expected > 100)


def main() -> None:
    build_release()
    DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    print("| Input | Labels | Time | Peak memory |\n|---|---|---|---|")
    for job in sys.argv[1:] or JOBS:
        image, labels, model_flags = JOBS[job]
        if not (DATA_DIRECTORY / image).exists():
            subprocess.run([sys.executable, __file__, "write", DATA_DIRECTORY / image], check=True)
        seconds, memory = measure_process(
            [SLABWISE, "predict", image, "-o", labels, "--overwrite", *model_flags]
        )
        subprocess.run([sys.executable, __file__, "check", DATA_DIRECTORY / labels], check=True)
        print(f"| {image} | {labels} | {seconds:.0f} s | {memory:.2f} GiB |", flush=True)


if __name__ == "__main__":
    if subcommand := {"write": write_input, "check": check_labels}.get("".join(sys.argv[1:2])):
        subcommand(Path(sys.argv[2]))
    else:
        main()
