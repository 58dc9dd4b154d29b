"""The deterministic input of every network fixture. networks.rs computes the same values."""

import numpy as np


def generate_window(shape):
    index = np.arange(np.prod(shape), dtype=np.int64)
    return (index**2 * 7919 % 1021 / 256 - 2).reshape(1, *shape)
