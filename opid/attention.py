"""Attention over a prefix tree. It plugs into stock transformers models, so there is no model code here."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from opid.tree import Tree

# (layer, query [heads, tokens, d], key and value [kv heads, tokens, d], scale) -> [tokens, heads, d]
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
TreeAttend = Callable[[Tree, torch.device, torch.dtype], Attend]


def delegated_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    """Registered with transformers. It hands each layer to the `attend` that was passed to the model."""
    return attend(module.layer_idx, query[0], key[0], value[0], kwargs.get("scaling"))[None], None


def masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """One sequence's attention, with grouped heads folded into the batch so that fused kernels accept the mask."""
    query = query.unflatten(0, (len(key), -1))  # [kv heads, group, queries, d]
    key, value = (states[:, None].expand(-1, query.shape[1], -1, -1) for states in (key, value))
    return F.scaled_dot_product_attention(query, key, value, bias, scale=scale).flatten(0, 1).transpose(0, 1)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask in additive form. Converting it once saves the kernel doing so in every layer."""
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


class BlockAttention:
    """Cuts the tree into blocks of queries. A block sees itself and the path to its first token, and nothing else.

    The work follows the length of the paths and not of the tree, and the number of calls ignores how much it branches.
    """

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        # Blocks of a quarter of a path keep both the masked-out work and the copies of keys small.
        self.block = max(128, (int(tree.positions.max()) + 1) // 4)
        order, subtree_end = torch.arange(len(tree.tokens), device=device), tree.subtree_end.to(device)
        keys, self.biases = [], []
        for start in range(0, len(order), self.block):
            queries = order[start : start + self.block, None]
            seen = (subtree_end[: start + self.block] > start).nonzero()[:, 0]
            keys.append(seen)
            self.biases.append(as_bias((seen <= queries) & (queries < subtree_end[seen]), dtype))
        self.keys, self.counts = torch.cat(keys), [len(seen) for seen in keys]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # One gather for all blocks: the backward pass of each gather fills a tensor the size of the tree.
        keys, values = (states.transpose(0, 1).index_select(0, self.keys).split(self.counts) for states in (key, value))
        return torch.cat(
            [
                masked_attention(queries, seen_keys.transpose(0, 1), seen_values.transpose(0, 1), bias, scale)
                for queries, seen_keys, seen_values, bias in zip(query.split(self.block, 1), keys, values, self.biases)
            ]
        )


class FlexTreeAttention:
    """The GPU path: one fused kernel, which skips the blocks of the mask that are empty."""

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        self.size, self.dtype = len(tree.tokens), dtype
        # Whole blocks, and never just one, so that a single compilation serves every tree.
        self.padded = max(256, -(-self.size // 128) * 128)
        ends = torch.cat((tree.subtree_end, torch.arange(self.size, self.padded) + 1)).to(device)

        def on_path(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key])

        self.mask = create_block_mask(on_path, None, None, self.padded, self.padded, device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        padding = (0, 0, 0, self.padded - self.size)
        states = (F.pad(part[None].to(self.dtype), padding).contiguous() for part in (query, key, value))
        kernel: Any = _compiled_flex() if query.is_cuda else flex_attention  # on a CPU only to test the mask
        return kernel(*states, block_mask=self.mask, scale=scale, enable_gqa=True)[0, :, : self.size].transpose(0, 1)


@functools.cache
def _compiled_flex() -> Any:
    return torch.compile(flex_attention, dynamic=True)
