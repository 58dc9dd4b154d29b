"""Generates docs/result.png, the README's figure, from the samples: python docs/make_figure.py"""

import subprocess
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
PANEL_HEIGHT = 280
TISSUE_COLORS = np.array(
    [[0, 0, 0], [80, 170, 255], [250, 215, 90], [215, 85, 85], [255, 255, 255]]
)


def run_predict(sample: str, model: str, output: Path) -> Path:
    arguments = ["predict", f"samples/{sample}", "-m", model, "-o", str(output)]
    subprocess.run(["cargo", "run", "--release", "--", *arguments], cwd=ROOT, check=True)
    return output


def read_axial_slice(path: Path) -> np.ndarray:
    return np.rot90(nibabel.load(path).get_fdata()[:, :, 40]).astype(int)


def create_panel(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
    method = Image.Resampling.NEAREST if image.height < PANEL_HEIGHT else Image.Resampling.LANCZOS
    return np.asarray(
        image.resize((image.width * PANEL_HEIGHT // image.height, PANEL_HEIGHT), method)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        tissues = read_axial_slice(
            run_predict("phantom.nii.gz", "ct-tissue", Path(directory) / "a.nii")
        )
        vessels = Image.open(run_predict("retina.jpg", "retina-vessels", Path(directory) / "b.png"))
        scan = (
            (read_axial_slice(ROOT / "samples/phantom.nii.gz").clip(-900, 500) + 900) * 255 // 1400
        )
        retina = np.asarray(Image.open(ROOT / "samples/retina.jpg"))
        panels = [scan, TISSUE_COLORS[tissues], retina, np.asarray(vessels) * 255]
    Image.fromarray(np.hstack([create_panel(pixels) for pixels in panels])).save(
        ROOT / "docs/result.png"
    )
