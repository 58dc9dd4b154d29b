"""Random CT phantoms of a trunk: 3 mm voxels, RAS axes, Hounsfield units.

To write the sample files: python weights/training/phantom.py samples
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

BACKGROUND, LUNG, FAT, SOFT_TISSUE, BONE = range(5)
SPACING = 3.0
Field = NDArray[np.floating]


class Phantom:
    """A synthetic CT scan (`values`) and its ground truth (`labels`), painted shape by shape.

    Each shape is a signed distance field in mm that is negative inside the shape.
    """

    def __init__(self, seed: int, shape: tuple[int, int, int] = (128, 104, 64)) -> None:
        self.rng = np.random.default_rng(seed)
        self.shape = shape
        grid = np.indices(shape, dtype=np.float32)
        self.x, self.y, self.z = (
            (axis - size / 2) * SPACING + self.generate_noise(16) * 4
            for axis, size in zip(grid, shape)
        )
        self.values = np.full(shape, self.uniform(-1024, -990), np.float32)
        self.labels = np.zeros(shape, np.uint8)
        self.edge_width = self.uniform(2.5, 4.5)
        self.texture = self.generate_noise(2)
        self.draw_body()

    def uniform(self, low: float, high: float) -> float:
        return float(self.rng.uniform(low, high))

    def generate_noise(self, period: int) -> Field:
        """Returns smooth unit-variance noise with a correlation length of about `period` voxels."""
        field = self.rng.standard_normal(
            [length // period + 2 for length in self.shape], np.float32
        )
        for axis, size in enumerate(self.shape):
            knots = np.arange(field.shape[axis])
            basis = np.exp(-(((np.arange(size)[:, None] / period - knots) / 0.7) ** 2))
            field = np.moveaxis(np.tensordot(basis.astype(np.float32), field, (1, axis)), 0, axis)
        return np.ascontiguousarray(field / field.std())

    def paint(self, distance: Field, value: float | Field, label: int) -> None:
        self.values += np.clip(0.5 - distance / self.edge_width, 0, 1) * (value - self.values)
        self.labels[distance < 0] = label

    def ellipsoid_distance(self, center: tuple[float, ...], radii: tuple[float, ...]) -> Field:
        offsets = [
            (position - origin) / radius
            for position, origin, radius in zip((self.x, self.y, self.z), center, radii)
        ]
        level = np.sqrt(sum(offset * offset for offset in offsets)) + 1e-6
        slope = (
            np.sqrt(sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii))) / level
        )
        return (level - 1) / (slope + 1e-6)

    def paint_bone(self, distance: Field, marrow: float) -> None:
        """Paints a bright cortex around marrow of about `marrow` HU, which can resemble muscle."""
        self.paint(distance, self.uniform(350, 900) * (1 + 0.2 * self.texture), BONE)
        marrow_value = marrow + self.uniform(-30, 50) + self.uniform(15, 50) * self.texture
        self.paint(distance + self.uniform(1.2, 3.2), marrow_value, BONE)

    def draw_body(self) -> None:
        uniform = self.uniform
        width, depth = uniform(140, 185), uniform(100, 135)
        skin = self.ellipsoid_distance((0, 0, 0), (width, depth, 900))
        self.draw_table(depth)
        fat, muscle = uniform(-125, -85) + 6 * self.texture, uniform(25, 65) + 8 * self.texture
        self.paint(skin, uniform(-20, 60), SOFT_TISSUE)
        self.paint(skin + uniform(1, 2.5), fat, FAT)
        wall = skin + uniform(7, 28) + 2 * self.generate_noise(10)
        self.paint(wall, muscle, SOFT_TISSUE)
        self.paint(
            np.maximum(wall, np.abs(self.generate_noise(9)) * 14 - uniform(0, 1.5)), fat, FAT
        )
        spine_y = -depth + uniform(62, 80)
        back = self.ellipsoid_distance(
            (0, spine_y - 25, 0), (uniform(45, 70), uniform(30, 45), 900)
        )
        cavity = np.maximum(wall + uniform(12, 22), -back)
        self.paint(cavity, fat, FAT)
        self.draw_abdomen(cavity, width, depth)
        diaphragm = uniform(-70, 170)
        self.draw_lungs(cavity, width, diaphragm)
        self.draw_skeleton(cavity, wall, spine_y, diaphragm)
        blurred = ndimage.gaussian_filter(self.values, uniform(0.2, 0.55))
        self.values = blurred + self.rng.standard_normal(self.shape, np.float32) * uniform(3, 22)

    def draw_table(self, depth: float) -> None:
        """Paints the scanner table: two thin shells around foam that is as dark as lung."""
        uniform = self.uniform
        depth_below_table = self.x**2 / uniform(500, 1500) - self.y - depth - uniform(-12, 15)
        half_thickness = uniform(4, 18)
        table = np.abs(depth_below_table - half_thickness) - half_thickness
        self.paint(table, uniform(-990, -820), BACKGROUND)
        self.paint(np.abs(table) - uniform(0.3, 2.5), uniform(-500, 300), BACKGROUND)

    def draw_abdomen(self, cavity: Field, width: float, depth: float) -> None:
        uniform = self.uniform
        for _ in range(12):
            center = (uniform(-0.7, 0.7) * width, uniform(-0.5, 0.6) * depth, uniform(-100, 100))
            organ = self.ellipsoid_distance(
                center, (uniform(15, 70), uniform(15, 60), uniform(20, 80))
            )
            value = uniform(0, 70) if uniform(0, 1) < 0.7 else uniform(70, 170)
            self.paint(np.maximum(organ, cavity), value + 5 * self.texture, SOFT_TISSUE)
        for period, radius in [(9, uniform(0, 2.5)), (14, uniform(7, 14)), (20, uniform(10, 22))]:
            # The common zeros of two noise fields form winding curves: vessels and bowel.
            tubes = (
                np.hypot(self.generate_noise(period), self.generate_noise(period)) * period * 2.4
                - radius
            )
            tubes = np.maximum(np.maximum(tubes, cavity + 4), -self.y - 0.2 * depth)
            self.paint(tubes, uniform(5, 90) + 10 * self.texture, SOFT_TISSUE)
            gas = np.maximum(
                tubes + 3,
                (self.generate_noise(12) + uniform(0, 1) * self.texture) * 6 + uniform(0, 5),
            )
            self.paint(gas, uniform(-1000, -850), BACKGROUND)

    def draw_lungs(self, cavity: Field, width: float, diaphragm: float) -> None:
        uniform = self.uniform
        for side in (-1, 1):
            dome = self.ellipsoid_distance(
                (side * width * 0.35, 15, diaphragm - 50),
                (width * uniform(0.5, 0.65), uniform(75, 105), 90),
            )
            filling = np.maximum(
                dome, diaphragm - uniform(0, 130) - self.z + 15 * self.generate_noise(20)
            )
            below_diaphragm = np.minimum(np.abs(dome + 3) - 3, filling)
            self.paint(np.maximum(below_diaphragm, cavity), uniform(35, 125), SOFT_TISSUE)
            # A lung ends in a thin wedge along the chest wall, lowest at the back.
            rise = (
                self.z
                - diaphragm
                + uniform(30, 80)
                - uniform(0, 0.5) * self.y
                + 5 * self.generate_noise(16)
            )
            wedge = -cavity - rise * (uniform(0.15, 0.6) + np.maximum(rise, 0) / 120)
            lung = np.maximum.reduce([cavity, -dome, uniform(15, 30) - side * self.x, wedge])
            lining = np.maximum(lung - uniform(3, 30), cavity)
            self.paint(np.where(self.labels == LUNG, 99, lining), uniform(35, 125), SOFT_TISSUE)
            heart = self.ellipsoid_distance((-15, 35, diaphragm + 70), (uniform(45, 65), 50, 55))
            self.paint(np.maximum(heart, cavity), uniform(35, 160), SOFT_TISSUE)
            vessels = np.clip(self.generate_noise(2) - 1.3, 0, 1) * uniform(100, 500)
            tissue = uniform(-890, -680) + 25 * self.texture + vessels
            self.paint(np.maximum(lung, -heart), tissue, LUNG)

    def draw_skeleton(self, cavity: Field, wall: Field, spine_y: float, diaphragm: float) -> None:
        uniform = self.uniform
        marrow, radius, vertebra_spacing = uniform(60, 220), uniform(15, 23), uniform(24, 36)
        x, y = self.x, self.y - spine_y
        self.paint(
            np.hypot(x + 10, y - radius - 14) - uniform(7, 12), uniform(35, 260), SOFT_TISSUE
        )
        level = np.abs(
            (self.z + uniform(0, vertebra_spacing)) % vertebra_spacing - vertebra_spacing / 2
        )
        column = np.hypot(x / 1.15, y) - radius
        self.paint(column, uniform(50, 100), SOFT_TISSUE)
        canal = np.hypot(x, y + radius + 8)
        self.paint(canal - 10, uniform(0, 40), SOFT_TISSUE)
        arch = np.maximum(
            np.abs(canal - 12) - uniform(2.5, 5), level - vertebra_spacing * uniform(0.25, 0.45)
        )
        spinous_process = np.maximum.reduce(
            [np.abs(x) - 3.5, np.abs(y + radius + 34) - 14, level - 9]
        )
        transverse_processes = np.maximum(
            np.hypot(y + radius + 8, level) - 4.5, np.abs(np.abs(x) - 28) - 14
        )
        self.paint_bone(np.maximum(column, level - vertebra_spacing / 2 + uniform(2, 5)), marrow)
        self.paint_bone(
            np.minimum.reduce([arch, spinous_process, transverse_processes]), marrow + 80
        )
        rib_level = np.abs(
            (self.z + uniform(0.2, 0.7) * self.y) % vertebra_spacing - vertebra_spacing / 2
        )
        ribs = np.hypot(cavity - 5, rib_level * 0.6) - uniform(3, 5)
        self.paint_bone(
            np.maximum.reduce([ribs, diaphragm - 110 - self.z, 25 - np.abs(x)]), marrow + 40
        )
        # Plates, balls and shafts approximate the pelvis and the hips.
        for _ in range(4):
            center = (uniform(-110, 110), uniform(-70, 50), diaphragm - uniform(60, 220))
            shape = self.ellipsoid_distance(
                center, (uniform(12, 55), uniform(12, 45), uniform(15, 70))
            )
            if uniform(0, 1) < 0.5:
                shape = np.maximum(shape, np.abs(self.generate_noise(30)) * 45 - uniform(3, 11))
            shape = np.maximum.reduce([shape, wall + 6, self.z - diaphragm + 40])
            self.paint(np.maximum(shape - uniform(0, 18), wall), uniform(25, 65), SOFT_TISSUE)
            self.paint_bone(shape, marrow + uniform(-70, 80))


def write_sample(output_directory: Path) -> None:
    """Writes the sample phantom and its labels, with a seed that training does not use."""
    phantom = Phantom(1_000_003)
    affine = np.diag([SPACING, SPACING, SPACING, 1])
    for name, data in [
        ("phantom.nii.gz", phantom.values.round().astype(np.int16)),
        ("phantom_labels.nii.gz", phantom.labels),
    ]:
        nibabel.save(nibabel.Nifti1Image(data, affine), output_directory / name)


if __name__ == "__main__":
    write_sample(Path(sys.argv[1]))
