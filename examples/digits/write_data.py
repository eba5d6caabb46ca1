"""Splits the handwritten digits that scikit-learn ships: write_data.py FOLDER

They are 1,797 pictures of 8 by 8 pixels, from 0 to 16: E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten
Digits", UCI Machine Learning Repository, 1998 (CC BY 4.0).
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

_FOR_TRAINING, _FOR_CALIBRATION = 1000, 200

if __name__ == "__main__":
    digits, folder = load_digits(), sys.argv[1]
    images, labels = digits.images[..., None].astype(np.float32), digits.target
    np.savez(f"{folder}/train.npz", image=images[:_FOR_TRAINING], digit=labels[:_FOR_TRAINING])
    np.savez(f"{folder}/test.npz", image=images[_FOR_TRAINING:], digit=labels[_FOR_TRAINING:])
    np.savez(f"{folder}/calibration.npz", image=images[:_FOR_CALIBRATION])
    # A common slip: the model scales its input itself, and these are scaled already.
    np.savez(f"{folder}/scaled_twice.npz", image=images[:_FOR_CALIBRATION] / 16)
