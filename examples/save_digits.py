"""Saves scikit-learn's copy of the UCI handwritten digits, shuffled, for train_digits.c."""

import sys

import numpy as np
from sklearn.datasets import load_digits

import tensorferry as ferry

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
ferry.save({"images": digits.data[order] / 16, "labels": digits.target[order]}, sys.argv[1])
