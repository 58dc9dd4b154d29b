"""Times reading a 512³ CT and writing its labels: python benches/peers/formats.py [FILE...]

Each figure is the minimum of three runs, with the files in the page cache. A write includes the
sync to disk. The compressed files have a different stem because ITK reads a.nii, if it exists, when
a.nii.gz is requested.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import scans
import SimpleITK as sitk
import tifffile
import zarr
from jobs import DATA_DIRECTORY, SCRIPT_DIRECTORY

sys.path.append(str(SCRIPT_DIRECTORY.parents[1] / "tests" / "data"))
import make_dicom
from pydicom import uid

FORMATS_DIRECTORY = DATA_DIRECTORY / "formats"
TRANSFER_SYNTAXES = {
    "dicom": uid.ExplicitVRLittleEndian,
    "dicom-deflated": uid.DeflatedExplicitVRLittleEndian,
    "dicom-rle": uid.RLELossless,
    "dicom-jpeg-lossless": uid.JPEGLosslessSV1,
    "dicom-jpeg-ls": uid.JPEGLSLossless,
    "dicom-jpeg-2000": uid.JPEG2000Lossless,
}
FILE_NAMES = [
    *(f"ct.{extension}" for extension in ("nii", "hdr", "nrrd", "mha", "tif", "npy", "zarr")),
    *(f"compressed.{extension}" for extension in ("nii.gz", "nrrd", "mha", "tif")),
    *TRANSFER_SYNTAXES,
]


def measure_min_seconds(operation: Callable[[], object]) -> float:
    def measure_once() -> float:
        os.sync()
        start = time.perf_counter()
        operation()
        os.sync()
        return time.perf_counter() - start

    return min(measure_once() for _ in range(3))


def save_image(image: sitk.Image, path: Path, compress: bool) -> None:
    array = sitk.GetArrayViewFromImage(image)
    if path.suffix == ".npy":
        np.save(path, array.T)
    elif path.suffix == ".zarr":
        zarr.create_array(path, data=array, chunks=(64, 256, 256), overwrite=True)
    else:
        sitk.WriteImage(image, path, useCompression=compress)


def create_input(path: Path, ct: sitk.Image) -> None:
    array = sitk.GetArrayViewFromImage(ct)
    if path.name == "compressed.tif":
        tifffile.imwrite(path, array, compression="zlib")
    elif path.name in TRANSFER_SYNTAXES:
        affine = nibabel.load(DATA_DIRECTORY / "ct.nii.gz").affine
        for index in range(len(array)):
            pixels = (array[index, None] + 1024).clip(0).astype("u2")
            position, orientation, spacing = make_dicom.compute_slice_geometry(affine, index)
            attributes = (
                position | orientation | spacing | {"RescaleSlope": 1, "RescaleIntercept": -1024}
            )
            dataset = make_dicom.create_image_dataset(pixels, str(index), **attributes)
            make_dicom.save_dataset(
                dataset, pixels, path / f"{index}.dcm", TRANSFER_SYNTAXES[path.name]
            )
    else:
        save_image(ct, path, path.name.startswith("compressed"))


def get_peer_reader(path: Path) -> tuple[str, Callable[[], object]]:
    if path.name in TRANSFER_SYNTAXES:
        list_series_files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames
        return "SimpleITK", lambda: sitk.ReadImage(list_series_files(str(path)))
    peer_readers = {
        ".npy": ("NumPy", lambda: np.load(path)),
        ".zarr": ("zarr", lambda: zarr.open_array(path)[:]),
    }
    return peer_readers.get(path.suffix, ("SimpleITK", lambda: sitk.ReadImage(path)))


def measure_format(name: str, ct: sitk.Image, ground_truth: sitk.Image) -> str:
    path = FORMATS_DIRECTORY / name
    if not path.exists():
        create_input(path, ct)
    extension = name.partition(".")[2] or "nii.gz"
    os.sync()
    command = [
        "cargo",
        "bench",
        "-q",
        "--bench",
        "files",
        "--",
        str(path),
        f"{DATA_DIRECTORY}/truth.nii.gz",
    ]
    process = subprocess.run(
        [*command, FORMATS_DIRECTORY / f"ours.{extension}"],
        cwd=SCRIPT_DIRECTORY,
        stdout=subprocess.PIPE,
        check=True,
    )
    read_seconds, write_seconds = map(float, process.stdout.split())
    peer, read_with_peer = get_peer_reader(path)
    peer_read_seconds = measure_min_seconds(read_with_peer)
    cells = (
        f"| {name} | {peer} | {read_seconds:.2f} s | {peer_read_seconds:.2f} s"
        f" | {peer_read_seconds / read_seconds:.1f}×"
    )
    if name in TRANSFER_SYNTAXES or name in ("compressed.nrrd", "compressed.mha", "compressed.tif"):
        return cells + " | | | |"
    peer_write_seconds = measure_min_seconds(
        lambda: save_image(ground_truth, FORMATS_DIRECTORY / f"theirs.{extension}", True)
    )
    return (
        cells + f" | {write_seconds:.2f} s | {peer_write_seconds:.2f} s"
        f" | {peer_write_seconds / write_seconds:.1f}× |"
    )


def main() -> None:
    FORMATS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    if not (DATA_DIRECTORY / "ct.nii.gz").exists():
        scans.write_ct(DATA_DIRECTORY)
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    ct, ground_truth = (
        sitk.ReadImage(DATA_DIRECTORY / f"{name}.nii.gz") for name in ("ct", "truth")
    )
    print("| File | Peer | Read: ours | Peer's | Ratio | Write: ours | Peer's | Ratio |")
    print("|---" * 8 + "|")
    for name in sys.argv[1:] or FILE_NAMES:
        print(measure_format(name, ct, ground_truth), flush=True)
        if name == "compressed.nii.gz":
            labels = nibabel.Nifti1Image(sitk.GetArrayViewFromImage(ground_truth).T, np.eye(4))
            seconds = measure_min_seconds(
                partial(nibabel.save, labels, FORMATS_DIRECTORY / "nibabel.nii.gz")
            )
            print(f"| {name} | nibabel | | | | | {seconds:.2f} s | |", flush=True)


if __name__ == "__main__":
    main()
