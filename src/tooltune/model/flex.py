"""Attention over a prefix tree on a GPU, as one block-sparse FlexAttention kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tooltune.chat.prefix_tree import PrefixTree

BLOCK = 128
_NO_WINDOW = 2**30


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, softcap: float | None) -> Any:
    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    return flex_attention(query, key, value, score_mod, mask, scale, enable_gqa=True)


# Uncompiled, it would hold every score. Inside a compiled layer, it becomes part of that layer's graph.
attend = torch.compile(_attend, fullgraph=True, dynamic=True)


def block_mask(tree: PrefixTree, window: int | None, device: torch.device) -> BlockMask:
    """Built from each block's extremes, so nothing here has an entry per pair of nodes."""
    padding = (0, -len(tree) % BLOCK)
    ends, positions = (np.pad(values, padding, "edge") for values in (tree.subtree_ends, tree.positions))
    reach = positions + (window or _NO_WINDOW)  # the first position that no longer sees a node
    end_blocks, position_blocks, reach_blocks = (values.reshape(-1, BLOCK) for values in (ends, positions, reach))
    starts = np.arange(0, len(ends), BLOCK)
    first_query = starts[:, None]
    some = (starts <= first_query) & (first_query < end_blocks.max(1))
    some &= position_blocks.min(1)[:, None] < reach_blocks.max(1)
    every = (starts < first_query) & (first_query + BLOCK <= end_blocks.min(1))
    every &= position_blocks.max(1)[:, None] < reach_blocks.min(1)

    def on_device(values: np.ndarray) -> Tensor:
        return torch.as_tensor(values.astype(np.int32), device=device)

    def listed(chosen: np.ndarray) -> list[Tensor]:
        return [on_device(part[None, None]) for part in (chosen.sum(1), np.argsort(~chosen, 1, kind="stable"))]

    # The window enters as data, so that layers with and without one share a kernel.
    node_ends, node_positions, node_reach = map(on_device, (ends, positions, reach))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < node_ends[key]) & (node_positions[query] < node_reach[key])

    (partial_counts, partial), (full_counts, full) = listed(some & ~every), listed(every)
    return BlockMask.from_kv_blocks(
        partial_counts, partial, full_counts, full, BLOCK, sees, seq_lengths=(len(tree), len(tree))
    )
