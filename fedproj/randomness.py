"""Random streams that depend only on the seed and on what they are for."""

import hashlib
import json

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed for a purpose, such as ("train", task, round, site)."""
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def create_numpy_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return NumPy's generator for a purpose."""
    return np.random.default_rng(derive_seed(seed, *purpose))
