"""Writes the files of a PACS export with pydicom."""

from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

AXIAL = [1, 0, 0, 0, 1, 0]
CORONAL = [1, 0, 0, 0, 0, -1]


def create_item(**attributes):
    item = pydicom.Dataset()
    item.update(attributes)
    return item


def create_uid(*parts):
    return uid.generate_uid(entropy_srcs=[repr(parts)])


def create_dataset(patient="A", number=2, **attributes):
    dataset = create_item(
        SOPClassUID=uid.CTImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        PatientID=patient,
        PatientName=f"Doe^{patient}",
        PatientBirthDate="",
        PatientSex="",
        StudyInstanceUID=create_uid(patient),
        StudyID="1",
        StudyDate="20200101",
        StudyTime="120000",
        AccessionNumber="",
        FrameOfReferenceUID=create_uid(patient, "frame"),
        SeriesInstanceUID=create_uid(patient, number),
        SeriesNumber=number,
        SeriesDescription="Abdomen",
        Modality="CT",
    )
    dataset.update(attributes)
    return dataset


def save_dataset(dataset, path, pixels=None):
    """`pixels` has the axes (frame, row, column) or (frame, row, column, sample)."""
    if pixels is not None:
        bit_count = 8 * pixels.itemsize
        defaults = {
            "Rows": pixels.shape[1],
            "Columns": pixels.shape[2],
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "BitsAllocated": bit_count,
            "BitsStored": bit_count,
            "HighBit": bit_count - 1,
            "PixelRepresentation": int(pixels.dtype.kind == "i"),
        }
        dataset.update({key: value for key, value in defaults.items() if key not in dataset})
        dataset.add_new("PixelData", "OW" if pixels.itemsize > 1 else "OB", pixels.tobytes())
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def write_series(directory, volume, spacing=(2, 1, 1), prefix="IM", cosines=AXIAL, **attributes):
    """Writes one file per slice of `volume`, which has the axes (slice, row, column).

    A value in `attributes` may be a function of the slice index.
    """
    normal = np.cross(cosines[:3], cosines[3:])
    paths = []
    for index, pixels in enumerate(volume):
        geometry = {
            "ImagePositionPatient": [f"{value:.4f}" for value in normal * spacing[0] * index],
            "ImageOrientationPatient": cosines,
            "PixelSpacing": list(spacing[1:]),
            "SliceThickness": spacing[0],
            "InstanceNumber": index + 1,
            "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        }
        values = {
            key: value(index) if callable(value) else value for key, value in attributes.items()
        }
        path = Path(directory, f"{prefix}{index:04}")
        paths.append(save_dataset(create_dataset(**geometry | values), path, pixels[None]))
    return paths
