"""Thins a crowded task type to a varied sample, as Skill0.5's WebShop split does with `other`."""

import numpy as np


def farthest_points(embeddings: np.ndarray, count: int, start: int) -> list[int]:
    """From `start`, keep adding the row whose nearest chosen row is farthest away by cosine."""
    if count >= len(embeddings):
        return list(range(len(embeddings)))
    unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    chosen, nearest = [start], np.full(len(unit), -np.inf)
    while len(chosen) < count:
        nearest = np.maximum(nearest, unit @ unit[chosen[-1]])
        nearest[chosen[-1]] = np.inf
        chosen.append(int(nearest.argmin()))
    return chosen
