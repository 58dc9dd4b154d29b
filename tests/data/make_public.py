"""Writes public.json: checksums of the public test files, as the reference libraries read them.

    python tests/data/make_public.py DIRECTORY

Requires the packages in benches/peers/requirements.txt. The entry is null for a file that its
reference library cannot read.
"""

import json
import sys
import warnings
from pathlib import Path

import imagecodecs
import nibabel
import nrrd
import numpy as np
import pydicom
import SimpleITK as sitk
import tifffile
from PIL import Image


def to_czyx(array):
    """Converts the axes (x, y, z, ...) to (channel, z, y, x)."""
    array = array.reshape(array.shape + (1,) * (3 - array.ndim)).T
    return array.reshape(-1, *array.shape[-3:])


def read_with_nibabel(path):
    image = nibabel.load(path)
    array = np.asarray(image.dataobj)
    if array.dtype.names:
        array = np.stack([array[name] for name in array.dtype.names], -1)
    return to_czyx(array.astype("f8", casting="same_kind")), image.affine


def read_with_itk(path):
    image = sitk.ReadImage(path)
    rank, affine = image.GetDimension(), np.eye(4)
    affine[:rank, :rank] = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    affine[:rank, 3] = image.GetOrigin()
    return to_czyx(sitk.GetArrayFromImage(image).T), np.diag([-1, -1, 1, 1]) @ affine


def read_with_pynrrd(path):
    array = to_czyx(nrrd.read(str(path))[0])
    return array, read_with_itk(path)[1] if array.shape[1] > 1 and "bz2" not in path.name else None


def read_with_pydicom(path):
    file = pydicom.dcmread(path)
    groups = file.get("PerFrameFunctionalGroupsSequence")
    if file.file_meta.TransferSyntaxUID == pydicom.uid.JPEGExtended12Bit:
        # Decode with libjpeg-turbo, whose rounding most decoders share.
        array = imagecodecs.jpeg8_decode(next(pydicom.encaps.generate_frames(file.PixelData)))
    else:
        array = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        array = pydicom.pixels.apply_color_lut(array, file) >> 8
    array = array.reshape(int(file.get("NumberOfFrames", 1)), file.Rows, file.Columns, -1)
    if groups:
        shared = file.SharedFunctionalGroupsSequence[0]
        normal = np.cross(
            *np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
        )
        positions = [
            normal @ group.PlanePositionSequence[0].ImagePositionPatient for group in groups
        ]
        array = array[np.argsort(positions[: len(array)])]
        file = shared.get("PixelValueTransformationSequence", [file])[0]
    array = array * float(file.get("RescaleSlope", 1)) + float(file.get("RescaleIntercept", 0))
    return np.moveaxis(array, -1, 0), read_with_itk(path)[
        1
    ] if "ImagePositionPatient" in file else None


def read_with_tifffile(path):
    with tifffile.TiffFile(path) as file:
        array, axes, page = file.asarray(), file.series[0].axes, file.pages[0]
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            array, axes = page.colormap[:, array] >> 8, "S" + axes
    if "S" in axes:
        array = np.moveaxis(array, axes.index("S"), 0)
    depth = array.shape[-3] if "Z" in axes or "I" in axes else 1
    return array.reshape(-1, depth, *array.shape[-2:]), None


def read_with_pillow(path):
    """Uses libpng for 16-bit files, because Pillow keeps only the high byte of 16-bit colors."""
    image = Image.open(path)
    if path.stem.endswith("16"):
        array = imagecodecs.png_decode(path.read_bytes())
    else:
        mode = {"P": "RGB", "1": "L"}.get(image.mode, image.mode)
        array = np.asarray(image.convert(mode + "A" * ("transparency" in image.info)))
    return np.moveaxis(np.atleast_3d(array), -1, 0)[:, None], None


READERS = {
    "nifti": read_with_nibabel,
    "mha": read_with_itk,
    "nrrd": read_with_pynrrd,
    "dicom": read_with_pydicom,
    "tiff": read_with_tifffile,
    "png": read_with_pillow,
}


def compute_digest(array, affine):
    """Returns the shape, the affine, the sum of the values and a sum with index-dependent signs."""
    values = np.nan_to_num(array.astype("f4")).astype("f8").ravel()
    signs = np.where(np.arange(values.size, dtype="u4") * np.uint32(2654435761) >> 31, -1, 1)
    digest = {"shape": array.shape, "sums": [values.sum(), values @ signs]}
    return digest if affine is None else digest | {"affine": affine[:3].round(6).tolist()}


def main(directory):
    lines = []
    for path in sorted(directory.glob("formats/**/*")) + [directory / "ct/dicom_series"]:
        name = path.relative_to(directory).as_posix()
        is_text = path.suffix in {".md", ".txt", ".raw", ".LICENSE", ".README"}
        if name.startswith("ct"):
            digest = compute_digest(
                *read_with_itk(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(path))
            )
        elif path.is_dir() or is_text or path.name.startswith(("LICENSE", "COPY")):
            continue
        else:
            reader = read_with_nibabel if ".nii" in path.suffixes else READERS[name.split("/")[1]]
            try:
                digest = compute_digest(*reader(path))
            except Exception as error:  # noqa: BLE001 (each library has different exception types)
                print(name, repr(error)[:150])
                digest = None
        lines.append(f"{json.dumps(name)}: {json.dumps(digest)}")
    (Path(__file__).parent / "public.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]))
