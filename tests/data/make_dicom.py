"""Writes the DICOM fixtures with pydicom. make_formats.py runs it."""

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

PATIENT_NAME = "Doe^Jane"
RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(
        pixels.view("u2"), lossless=True, predictor=1, bitspersample=16
    ),
    uid.JPEGLSLossless: lambda pixels: imagecodecs.jpegls_encode(pixels.view("u2")),
    uid.JPEG2000Lossless: lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k"),
    uid.JPEGBaseline8Bit: lambda pixels: imagecodecs.jpeg8_encode(
        pixels, level=100, subsampling="444"
    ),
}


def format_decimals(values):
    return [f"{value:.12f}" for value in values]


def create_dataset(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def create_image_dataset(pixels, name, series=2, **values):
    """Creates a dataset for `pixels`, whose axes are (frame, row, column) and optionally RGB."""
    dataset = create_dataset(
        SOPClassUID=uid.CTImageStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[name]),
        SeriesInstanceUID=uid.generate_uid(entropy_srcs=[str(series)]),
        SeriesNumber=series,
        InstanceNumber=1,
        Modality="CT",
        PatientName=PATIENT_NAME,
        SeriesDescription=PATIENT_NAME,
        Rows=pixels.shape[1],
        Columns=pixels.shape[2],
        SamplesPerPixel=3 if pixels.ndim == 4 else 1,
        PhotometricInterpretation="RGB" if pixels.ndim == 4 else "MONOCHROME2",
        BitsAllocated=8 * pixels.itemsize,
        BitsStored=8 * pixels.itemsize,
        HighBit=8 * pixels.itemsize - 1,
        PixelRepresentation=int(pixels.dtype.kind == "i"),
    )
    if pixels.ndim == 4:
        dataset.PlanarConfiguration = 0
    if len(pixels) > 1:
        dataset.NumberOfFrames = len(pixels)
    dataset.update(values)
    return dataset


def save_dataset(dataset, pixels, path, syntax=uid.ExplicitVRLittleEndian, fragment_count=1):
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    is_rle = syntax == uid.RLELossless
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if is_rle else syntax
    if syntax in ENCODERS:
        frames = [bytes(ENCODERS[syntax](np.ascontiguousarray(frame))) for frame in pixels]
        dataset.add_new("PixelData", "OB", encapsulate(frames, fragment_count, has_bot=False))
        dataset["PixelData"].is_undefined_length = True
    else:
        byte_order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
        pixel_bytes = pixels.astype(pixels.dtype.newbyteorder(byte_order)).tobytes()
        dataset.add_new("PixelData", "OW" if pixels.itemsize > 1 else "OB", pixel_bytes)
    if is_rle:
        dataset.compress(syntax, generate_instance_uid=False, encoding_plugin="pydicom")
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def compute_slice_geometry(affine, depth):
    """Returns the position, orientation and pixel spacing attributes of the slice at `depth`."""
    lps_affine = RAS_TO_LPS @ affine
    pixel_spacing = np.linalg.norm(lps_affine[:3, :2], axis=0)
    return (
        {"ImagePositionPatient": format_decimals((lps_affine @ [0, 0, depth, 1])[:3])},
        {
            "ImageOrientationPatient": format_decimals(
                (lps_affine[:3, :2] / pixel_spacing).T.ravel()
            )
        },
        {"PixelSpacing": format_decimals(pixel_spacing[::-1])},
    )


def encode_slice(scan, index):
    """Returns signed pixels and their rescale attributes. The slope alternates: 1, 0.5."""
    slope = 0.5 if index % 2 else 1
    pixels = ((scan[:, :, index].T[None] - 40.0) / slope).astype("i2")
    return pixels, {"RescaleSlope": slope, "RescaleIntercept": 40}


def write_series(directory, scan, affine, syntax=uid.ExplicitVRLittleEndian, depths=None, **values):
    """Writes one file per slice, with shuffled names, no extension and equal instance numbers."""
    for index, depth in enumerate(depths or range(scan.shape[2])):
        name = f"{(37 * index + 11) % 53:02}{values.get('series', '')}"
        pixels, scaling = encode_slice(scan, index)
        position, orientation, spacing = compute_slice_geometry(affine, depth)
        dataset = create_image_dataset(
            pixels, name, **position, **orientation, **spacing, **scaling, **values
        )
        save_dataset(dataset, pixels, directory / name, syntax)


def write_enhanced(path, scan, affine, syntax, fragment_count=1):
    """Writes an enhanced multi-frame file whose frames are shuffled."""
    order = np.random.default_rng(0).permutation(scan.shape[2])
    slices = [encode_slice(scan, index) for index in order]
    _, orientation, spacing = compute_slice_geometry(affine, 0)
    shared = create_dataset(
        PlaneOrientationSequence=[create_dataset(**orientation)],
        PixelMeasuresSequence=[create_dataset(**spacing)],
    )
    per_frame_groups = [
        create_dataset(
            PlanePositionSequence=[create_dataset(**compute_slice_geometry(affine, index)[0])],
            PixelValueTransformationSequence=[create_dataset(**scaling)],
        )
        for index, (_, scaling) in zip(order, slices, strict=True)
    ]
    pixels = np.concatenate([frame for frame, _ in slices])
    dataset = create_image_dataset(
        pixels,
        path.name,
        SOPClassUID=uid.EnhancedCTImageStorage,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=per_frame_groups,
        # The icon's Rows and PixelData must not be mistaken for those of the image.
        IconImageSequence=[create_dataset(Rows=1, Columns=2, BitsAllocated=8, PixelData=b"ab")],
    )
    dataset["PerFrameFunctionalGroupsSequence"].is_undefined_length = fragment_count > 1
    dataset["IconImageSequence"].is_undefined_length = True
    save_dataset(dataset, pixels, path, syntax, fragment_count)


def add_unknown_sequence(path):
    """Inserts a private sequence as archives do: VR UN, undefined length, implicit VR inside."""
    nested_element = b"\x09\x00\x01\x10\x02\x00\x00\x00hi"
    element = (
        b"\x09\x00\x10\x10UN\0\0\xff\xff\xff\xff\xfe\xff\x00\xe0\xff\xff\xff\xff" + nested_element
    )
    element += b"\xfe\xff\x0d\xe0\0\0\0\0\xfe\xff\xdd\xe0\0\0\0\0"
    path.write_bytes(
        path.read_bytes().replace(b"\x10\x00\x10\x00PN", element + b"\x10\x00\x10\x00PN")
    )
    assert pydicom.dcmread(path).PatientName == PATIENT_NAME


def write_oriented_scans(directory, scan, affine):
    for name, syntax in [
        ("explicit", uid.ExplicitVRLittleEndian),
        ("implicit", uid.ImplicitVRLittleEndian),
        ("jpeg-2000", uid.JPEG2000Lossless),
    ]:
        write_series(directory / f"series-{name}", scan, affine, syntax)
    add_unknown_sequence(directory / "series-explicit/11")
    for name, syntax, fragment_count in [
        ("plain", uid.ExplicitVRLittleEndian, 1),
        ("implicit", uid.ImplicitVRLittleEndian, 1),
        ("big-endian", uid.ExplicitVRBigEndian, 1),
        ("deflated", uid.DeflatedExplicitVRLittleEndian, 1),
        ("rle", uid.RLELossless, 1),
        ("jpeg-lossless", uid.JPEGLosslessSV1, 1),
        ("jpeg-ls", uid.JPEGLSLossless, 2),
        ("jpeg-2000", uid.JPEG2000Lossless, 3),
    ]:
        write_enhanced(directory / f"enhanced-{name}.dcm", scan, affine, syntax, fragment_count)


def write_edge_cases(directory, scan, affine, tilted):
    # The slices are 2 mm apart.
    write_series(directory / "gap", scan, affine, depths=[0, 1, 2, 4, 5])
    write_series(directory / "jitter", scan, affine, depths=[0, 1.0005, 1.9995, 3, 4.0005, 5])
    write_series(directory / "tilted", scan, tilted)
    write_series(directory / "study", scan[:, :, :3], affine, series=2)
    write_series(directory / "study", scan[:, :, :2], affine, series=7)
    screenshot = np.zeros((1, 4, 4), "u1")
    save_dataset(
        create_image_dataset(screenshot, "dose", series=999), screenshot, directory / "study/dose"
    )
    image_type = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    write_series(directory / "study", scan, affine, depths=[0], series=1, ImageType=image_type)


def write_2d_images(directory, rgb):
    save_dataset(create_image_dataset(rgb[None], "rgb"), rgb[None], directory / "rgb.dcm")
    save_dataset(
        create_image_dataset(rgb[None], "rle"),
        rgb[None],
        directory / "rgb-rle.dcm",
        uid.RLELossless,
    )
    planar = create_image_dataset(rgb[None], "planar", PlanarConfiguration=1)
    save_dataset(planar, rgb.transpose(2, 0, 1), directory / "rgb-planar.dcm")
    lossy = create_image_dataset(rgb[None], "jpeg", PhotometricInterpretation="YBR_FULL_422")
    save_dataset(lossy, rgb[None], directory / "lossy-jpeg.dcm", uid.JPEGBaseline8Bit)
    ycbcr = pydicom.pixels.convert_color_space(rgb[None], "RGB", "YBR_FULL")
    save_dataset(
        create_image_dataset(ycbcr, "ybr", PhotometricInterpretation="YBR_FULL"),
        ycbcr,
        directory / "lossy-ybr.dcm",
    )
