"""Seeds for stochastic rounding."""

import operator
import os
import random
from typing import SupportsIndex, TypeAlias

import numpy as np

# In quotes, because importing numpy.random takes longer than importing lowprec.
Seed: TypeAlias = "SupportsIndex | np.random.Generator | None"

_fresh = random.Random()
os.register_at_fork(after_in_child=_fresh.seed)


def seed_of_call(rounding: str, seed: Seed) -> int:
    if rounding != "stochastic":
        return 0
    if seed is None:
        return _fresh.getrandbits(64)
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(2**64, dtype=np.uint64))
    number = operator.index(seed)
    if not 0 <= number < 2**64:
        raise ValueError(f"a seed must be from 0 to 2**64 - 1, not {number}")
    return number
