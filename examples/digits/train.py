"""Trains a small classifier of digits: train.py train.npz classifier.keras"""

import sys

import keras
import numpy as np

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input([8, 8, 1], name="image"),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(10),
        ]
    )
    data = np.load(sys.argv[1])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(data["image"], data["digit"], epochs=30, verbose=0)
    model.save(sys.argv[2])
