"""Randomness as a function of the seed and the step, so that a checkpoint need not store any."""

import zlib

import numpy as np


def seed_for(*parts: int | str) -> int:
    numbers = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in parts]
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1, np.uint64)[0] >> 1)


def random_for(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(seed_for(*parts))
