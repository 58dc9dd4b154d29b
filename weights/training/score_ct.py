"""Prints lung and bone Dice of ct-tissue's labels against TotalSegmentator's `total` labels.

python weights/training/score_ct.py PREDICTED REFERENCE
"""

import sys
from typing import NamedTuple

import nibabel
import numpy as np
from numpy.typing import NDArray
from phantom import BONE, LUNG


class Structure(NamedTuple):
    predicted_label: int
    reference_labels: NDArray[np.integer]


STRUCTURES = {
    "lung": Structure(LUNG, np.r_[10:15]),
    "bone": Structure(BONE, np.r_[25:51, 69:79, 91:117]),
}

if __name__ == "__main__":
    predicted, reference = (nibabel.Nifti1Image.load(path).get_fdata() for path in sys.argv[1:])
    for name, structure in STRUCTURES.items():
        predicted_mask = predicted == structure.predicted_label
        reference_mask = np.isin(reference, structure.reference_labels)
        dice = (
            2
            * (predicted_mask & reference_mask).sum()
            / (predicted_mask.sum() + reference_mask.sum())
        )
        print(f"{name}: {dice:.3f}")
