"""Writes one scan and one 2D image in every supported format, using the reference libraries.

    python tests/data/make_formats.py

Requires the packages in benches/peers/requirements.txt. The output subdirectories are `placed` (the
scan with its world geometry), `stacks` (the scan without an orientation), `pictures` (the 2D
image), `masks` (its labels) and `dicom` (irregular DICOM series).
"""

import json
import shutil
from pathlib import Path

import make_dicom
import nibabel
import nrrd
import numcodecs
import numpy as np
import rasterio
import SimpleITK as sitk
import tifffile
import zarr
from ome_zarr.format import FormatV04, FormatV05
from ome_zarr.writer import write_multiscale
from PIL import Image
from scipy.spatial.transform import Rotation

OUTPUT_DIRECTORY = Path(__file__).parent / "formats"
RNG = np.random.default_rng(0)
# The axes are (x, y, z). Every data type represents these values exactly.
SCAN = RNG.integers(0, 101, (18, 12, 6)).astype("i2")
SPACING = np.array([1.25, 1.5, 2])
AFFINE = nibabel.affines.from_matvec(
    Rotation.from_euler("xyz", [10, -5, 170], degrees=True).as_matrix() * SPACING, [20, -7, 3]
)
# Four constant colors, in 16×16 blocks that survive JPEG compression.
LABELS = np.kron([[0, 1, 2], [3, 0, 1]], np.ones((16, 16), "u1"))[:24, :40].astype("u1")
PALETTE = np.array([[0, 0, 0], [200, 30, 60], [20, 220, 90], [70, 80, 250]], "u1")
RGB_IMAGE = PALETTE[LABELS]
TIFF_COLOR_MAP = np.pad(PALETTE.T.astype("u2") * 257, [(0, 0), (0, 252)])


def write_nifti(directory):
    def save_nifti(image_class, name, scan=SCAN, dtype="<i2"):
        header = image_class.header_class(endianness=dtype[0])
        image = image_class(scan, AFFINE, header, dtype=dtype)
        image.set_qform(AFFINE, 1), image.set_sform(AFFINE, 1)
        nibabel.save(image, directory / name)

    save_nifti(nibabel.Nifti1Image, "../scan.nii")
    save_nifti(nibabel.Nifti2Image, "two.nii")
    save_nifti(nibabel.Nifti2Image, "two-big-endian.nii.gz", dtype=">f8")
    save_nifti(nibabel.Nifti1Pair, "pair.hdr")
    save_nifti(nibabel.Nifti1Pair, "pair-packed.hdr.gz", dtype=">u4")
    save_nifti(nibabel.Nifti2Pair, "pair-two.hdr", dtype="<u1")


def write_with_itk(directory):
    scan = sitk.ReadImage(OUTPUT_DIRECTORY / "scan.nii")
    reoriented = sitk.DICOMOrient(scan, "SAL")
    for extension in ["nrrd", "nhdr", "mha", "mhd"]:
        sitk.WriteImage(scan, directory / f"itk-{extension}.{extension}")
        float_scan = sitk.Cast(reoriented, sitk.sitkFloat32)
        sitk.WriteImage(
            float_scan, directory / f"turned-{extension}.{extension}", useCompression=True
        )


def write_with_pynrrd(directory):
    for name, dtype, encoding, space, signs in [
        ("ras.nrrd", ">i4", "gzip", "right-anterior-superior", [1, 1, 1]),
        ("las.nrrd", "u1", "bzip2", "LAS", [-1, 1, 1]),
        ("text.nrrd", "f8", "ascii", "left-posterior-superior", [-1, -1, 1]),
        ("detached.nhdr", ">u2", "raw", "RAS", [1, 1, 1]),
    ]:
        world = np.diag(signs) @ AFFINE[:3]
        header = {"space": space, "space directions": world[:, :3].T, "space origin": world[:, 3]}
        nrrd.write(str(directory / name), SCAN.astype(dtype), header | {"encoding": encoding})


def write_npy_volumes(directory):
    np.save(directory / "c-order.npy", SCAN)
    np.save(directory / "fortran.npy", np.asfortranarray(SCAN.astype(">f4")))
    np.save(directory / "channel-first.npy", SCAN[None].astype("f2"))
    np.save(directory / "channel-last.npy", SCAN[..., None].astype("i8"))


def write_tiff_stacks(directory):
    planes, (x, y, z) = SCAN.T, SPACING
    tifffile.imwrite(directory / "plain.tif", planes)
    tifffile.imwrite(directory / "lzw.tif", planes, compression="lzw", predictor=2, byteorder=">")
    tifffile.imwrite(
        directory / "tiled.tif",
        planes.astype("f4"),
        tile=(16, 16),
        compression="zstd",
        bigtiff=True,
    )
    tifffile.imwrite(directory / "truncated.tif", planes, truncate=True)
    tifffile.imwrite(directory / "no-axes.tif", planes, imagej=True)
    first, *rest = (Image.fromarray(plane.astype("u1")) for plane in planes)
    first.save(directory / "pillow.tiff", save_all=True, append_images=rest, compression="packbits")
    imagej = {"axes": "ZYX", "spacing": z, "unit": "mm"}
    for name, truncate in [("spaced-imagej", False), ("spaced-one-page", True)]:
        tifffile.imwrite(
            directory / f"{name}.tif",
            planes,
            imagej=True,
            resolution=(1 / x, 1 / y),
            metadata=imagej,
            truncate=truncate,
        )
    ome = {"axes": "ZYX", "UUID": "0"}
    for axis, size in zip("XYZ", SPACING, strict=True):
        ome |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": "mm"}
    tifffile.imwrite(directory / "spaced.ome.tif", planes, metadata=ome, compression="zlib")
    tifffile.imwrite(directory / "spaced-nnunet_0000.tif", planes)
    (directory / "spaced-nnunet.json").write_text(json.dumps({"spacing": [z, y, x]}))


def write_ome_zarr(path, array, axis_names, version, chunks, **options):
    axis_types = {"t": "time", "c": "channel"}
    axes = [{"name": name, "type": axis_types.get(name, "space")} for name in axis_names]
    axes = [axis | {"unit": "millimeter"} if axis["type"] == "space" else axis for axis in axes]
    scale = [float(dict(zip("xyz", SPACING, strict=True)).get(name, 1)) for name in axis_names]
    transformations = [
        {"type": "scale", "scale": scale},
        {"type": "translation", "translation": scale},
    ]
    group = zarr.open_group(path, mode="w", zarr_format=version.zarr_format)
    write_multiscale(
        [array], group, version, axes=axes, coordinate_transformations=[transformations],
        storage_options={"chunks": chunks, **options},
    )  # fmt: skip


def write_zarr_volumes(directory):
    planes = SCAN.T
    write_ome_zarr(
        directory / "spaced-4.ome.zarr", planes[None, None], "tczyx", FormatV04(), (1, 1, 4, 12, 10)
    )
    write_ome_zarr(directory / "spaced-5.zarr", planes.astype("f4"), "zyx", FormatV05(), (6, 8, 18))
    blosc = zarr.codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")
    zarr.create_array(
        directory / "sharded.zarr",
        data=planes,
        chunks=(2, 5, 9),
        shards=(6, 15, 9),
        compressors=blosc,
    )
    for name, compressor, order in [
        ("zlib", numcodecs.Zlib(), "F"),
        ("blosc", numcodecs.Blosc(), "C"),
    ]:
        zarr.create_array(
            directory / f"{name}.zarr",
            data=planes.astype(">u2"),
            chunks=(6, 12, 10),
            zarr_format=2,
            compressors=compressor,
            order=order,
        )


def write_2d_images(directory):
    rgba = np.dstack([RGB_IMAGE, np.full_like(LABELS, 255)])
    Image.fromarray(RGB_IMAGE).save(directory / "../picture.png")
    Image.fromarray(RGB_IMAGE).save(directory / "rgb.bmp")
    indexed = Image.fromarray(LABELS, "P")
    indexed.putpalette(PALETTE.tobytes())
    indexed.save(directory / "palette.bmp")
    for name, pixels, options in [
        ("rgb", RGB_IMAGE, {}),
        ("strips", RGB_IMAGE, {"rowsperstrip": 5, "compression": "zlib", "predictor": 2}),
        ("alpha", rgba, {"tile": (16, 16), "compression": "lzw"}),
        ("planar", RGB_IMAGE.transpose(2, 0, 1), {"tile": (16, 32), "compression": "zlib"}),
        ("one-tile", RGB_IMAGE.transpose(2, 0, 1), {"tile": (64, 64), "compression": "zlib"}),
        ("wide", RGB_IMAGE.astype(">u2"), {"bigtiff": True, "compression": "zlib"}),
        (
            "float",
            RGB_IMAGE.astype("f4"),
            {"tile": (16, 16), "compression": "zlib", "predictor": 3},
        ),
        ("lossy-jpeg", RGB_IMAGE, {"tile": (16, 16), "compression": "jpeg", "subsampling": (1, 1)}),
    ]:
        tifffile.imwrite(directory / f"tiff-{name}.tif", pixels, photometric="rgb", **options)
    tifffile.imwrite(
        directory / "tiff-palette.tif", LABELS, photometric="palette", colormap=TIFF_COLOR_MAP
    )
    orientation_tags = [(274, "H", 1, 6)]
    tifffile.imwrite(
        directory / "tiff-turned.tif",
        np.rot90(RGB_IMAGE),
        extratags=orientation_tags,
        tile=(16, 16),
        compression="zlib",
    )
    assert np.array_equal(Image.open(directory / "tiff-turned.tif"), RGB_IMAGE)
    with tifffile.TiffWriter(directory / "pyramid.ome.tif") as file:
        planes, options = (
            RGB_IMAGE.transpose(2, 0, 1),
            {"photometric": "minisblack", "compression": "zlib"},
        )
        file.write(planes, subifds=1, metadata={"axes": "CYX"}, **options)
        file.write(planes[:, ::2, ::2], subfiletype=1, **options)
    georeference = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(0.5, 0.1, 5e5, 0.1, -0.5, 46e5),
    }
    with rasterio.open(
        directory / "map.tif", "w", "COG", 40, 24, 3, dtype="uint8", **georeference
    ) as file:
        file.write(RGB_IMAGE.transpose(2, 0, 1))
    np.save(directory / "channels-last.npy", RGB_IMAGE)
    np.save(directory / "channels-first.npy", RGB_IMAGE.transpose(2, 0, 1))
    write_ome_zarr(
        directory / "picture.ome.zarr",
        RGB_IMAGE.transpose(2, 0, 1),
        "cyx",
        FormatV05(),
        (2, 24, 40),
    )
    zarr.create_array(directory / "named.zarr", data=RGB_IMAGE, dimension_names=["y", "x", "c"])
    for extension in ["nrrd", "mha"]:
        vectors = sitk.GetImageFromArray(RGB_IMAGE, isVector=True)
        vectors.SetSpacing([0.5, 0.25])
        sitk.WriteImage(
            vectors, directory / f"vectors-{extension}.{extension}", useCompression=True
        )
    make_dicom.write_2d_images(directory, RGB_IMAGE)


def write_masks(directory):
    indexed = Image.fromarray(LABELS, "P")
    indexed.putpalette(PALETTE.tobytes())
    for name in ["../labels.png", "palette.bmp", "palette.tif"]:
        indexed.save(directory / name)
    Image.fromarray(LABELS).save(directory / "grey.bmp")
    tifffile.imwrite(
        directory / "white-is-zero.tif", LABELS, photometric="miniswhite", compression="zlib"
    )
    tifffile.imwrite(directory / "two-bits.tif", LABELS, bitspersample=2)
    tifffile.imwrite(directory / "grey-as-rgb.tif", np.dstack([LABELS] * 3), compression="zlib")
    np.save(directory / "floats.npy", LABELS.astype("f2"))
    np.save(directory / "channel-last.npy", LABELS[..., None])
    np.save(directory / "channel-first.npy", LABELS[None])
    Image.fromarray(LABELS > 0).save(directory / "../one-bit.bmp")
    sparse = {"tiled": True, "blockxsize": 16, "blockysize": 16, "sparse_ok": True, "nodata": 1}
    with rasterio.open(
        directory / "sparse.tif", "w", "GTiff", 40, 24, 1, dtype="uint16", **sparse
    ) as file:
        file.write(LABELS[None])


def main():
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    for name, writers in {
        "placed": [
            write_nifti,
            write_with_itk,
            write_with_pynrrd,
            lambda directory: make_dicom.write_oriented_scans(directory, SCAN, AFFINE),
        ],
        "stacks": [write_npy_volumes, write_tiff_stacks, write_zarr_volumes],
        "pictures": [write_2d_images],
        "masks": [write_masks],
    }.items():
        (OUTPUT_DIRECTORY / name).mkdir(parents=True)
        for write in writers:
            write(OUTPUT_DIRECTORY / name)
    nibabel.save(
        nibabel.Nifti1Image(SCAN, np.diag([*SPACING * [-1, -1, 1], 1])),
        OUTPUT_DIRECTORY / "square.nii",
    )
    tilted = AFFINE @ [[1, 0, 0, 0], [0, 1, 0.4, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    nibabel.save(nibabel.Nifti1Image(SCAN, tilted), OUTPUT_DIRECTORY / "tilted.nii")
    make_dicom.write_edge_cases(OUTPUT_DIRECTORY / "dicom", SCAN, AFFINE, tilted)


if __name__ == "__main__":
    main()
