"""Packs rows into prefix trees, so that a token which several rows share is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from opid.records import Row, Tokens


@dataclass
class Tree:
    """Tokens in depth-first order, so that token j is on token i's path exactly when j <= i < subtree_end[j]."""

    rows: list[int]  # which of the packed rows these are, in the order of `targets`
    tokens: Tensor  # [size]
    positions: Tensor  # [size], each token's place in its own row
    subtree_end: Tensor  # [size]
    sources: Tensor  # [response tokens], the token that predicts each one
    targets: Tensor  # [response tokens]


def common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def pack(rows: Sequence[Row], budget: int) -> Iterator[Tree]:
    """Trees of at most `budget` tokens, or of one path where a row is longer. With budget 0, plain rows."""
    inputs = [np.concatenate((row.prompt, row.response[:-1])) for row in rows]
    members: list[tuple[int, int]] = []  # a row, and how many tokens it shares with the one before
    size = 0
    for index in sorted(range(len(rows)), key=lambda index: inputs[index].tobytes()):
        shared = common_prefix(inputs[members[-1][0]], inputs[index]) if members else 0
        if shared < size and size + len(inputs[index]) - shared > budget:
            yield _build(rows, inputs, members, size)
            members, size, shared = [], 0, 0
        members.append((index, shared))
        size += len(inputs[index]) - shared
    if members:
        yield _build(rows, inputs, members, size)


def _build(rows: Sequence[Row], inputs: list[Tokens], members: list[tuple[int, int]], size: int) -> Tree:
    tokens, positions, subtree_end = (np.full(size, size) for _ in range(3))
    path = np.empty(max(len(inputs[index]) for index, _ in members), dtype=np.int64)  # position -> place in the tree
    sources = []
    start = depth = 0
    for index, shared in members:
        subtree_end[path[shared:depth]] = start
        depth = len(inputs[index])
        end = start + depth - shared
        tokens[start:end] = inputs[index][shared:]
        positions[start:end] = np.arange(shared, depth)
        path[shared:depth] = np.arange(start, end)
        sources.append(path[depth - len(rows[index].response) : depth].copy())
        start = end
    targets = np.concatenate([rows[index].response for index, _ in members]).astype(np.int64)
    arrays = (tokens, positions, subtree_end, np.concatenate(sources), targets)
    return Tree([index for index, _ in members], *map(torch.from_numpy, arrays))
