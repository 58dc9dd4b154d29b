"""Writes the inputs and networks of the end-to-end jobs.

Usage: python benches/peers/inputs.py DIRECTORY"""

import sys
from pathlib import Path

import networks
from nnunet_models import write_models
from PIL import Image, ImageDraw, ImageFont
from scans import SAMPLES_DIRECTORY, read_nifti, write_ct, write_nifti, write_pairs


def write_photo(directory: Path) -> None:
    """Writes photo.jpg: the sample photograph, upsampled to 3840×2160."""
    sample = Image.open(SAMPLES_DIRECTORY / "retina.jpg")
    sample.resize((3840, 2160), box=(0, 308, 1411, 1102)).save(directory / "photo.jpg", quality=92)


def render_page() -> Image.Image:
    """Renders an A4 page at 600 dpi with the first lines of the license in 4-point type."""
    image = Image.new("L", (4961, 7016), 255)
    lines = (Path(__file__).parents[2] / "LICENSE-APACHE").read_text().splitlines()[:110]
    text = "\n".join(f"{line:80}{line}" for line in lines)
    ImageDraw.Draw(image).text((300, 300), text, 0, ImageFont.load_default(34), spacing=24)
    return image


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    networks.export_onnx("unet", output_directory)
    networks.export_onnx("nnunet-2d", output_directory)
    networks.export_onnx("text-detector", output_directory)
    write_photo(output_directory)
    render_page().save(output_directory / "page.png")
    if not (output_directory / "ct.nii.gz").exists():
        write_ct(output_directory)
    for name, organ_count in (("score", 13), ("score-118", 117)):
        if not (output_directory / f"{name}-specks-predicted.nii.gz").exists():
            write_pairs(output_directory, name, organ_count)
    write_nifti(
        output_directory / "tiny.nii.gz",
        read_nifti(SAMPLES_DIRECTORY / "phantom.nii.gz")[48:80, 36:68, 16:48],
    )
    write_models(output_directory)
