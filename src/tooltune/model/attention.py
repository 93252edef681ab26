"""Attention over a prefix tree, a block of queries at a time.

A block reads only the keys that one of its queries can see, so the work follows the tree, not the square of its size.
Far down a row, scores are recomputed in the backward pass, which keeps memory linear in the number of nodes. Plain
matrix products serve because the fused CPU kernel has no soft-cap and FlexAttention has no backward pass on a CPU.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface

from tooltune.chat.prefix_tree import Ints, PrefixTree
from tooltune.model import flex
from tooltune.model.head import soft_cap_slope, soft_capped

IMPLEMENTATION = "prefix_tree"

# On a CPU a block's scores should stay in cache; on a GPU each kernel launch should have enough to do.
CPU_BLOCK_QUERIES = 128
GPU_BLOCK_QUERIES = 1024
# Each new matrix shape costs a kernel build, so key counts are rounded up to a multiple of this.
KEY_MULTIPLE = 32
# On a CPU, a block with no more keys than this keeps its weights for the backward pass.
MAX_KEYS_KEPT = 1024


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into attention weights."""

    scale: float
    softcap: float | None
    window: int | None

    def capped(self, scores: Tensor) -> Tensor:
        """Overwrites `scores`, which are already scaled."""
        return soft_capped(scores, self.softcap)


class Attender(Protocol):
    """What travels to each layer as the `attender` keyword argument.

    Queries and the result are (key heads, nodes, queries per key head, width); keys and values lack the third axis.
    """

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor: ...


class Block(NamedTuple):
    queries: slice
    keys: Tensor
    first_masked: int  # every query sees the keys before this one
    mask: Tensor  # (queries, 1, keys from `first_masked`), added to the scores


class TreeAttender:
    """Lets each node of `tree` attend to its ancestors. Those before `first` come as keys and values alone."""

    def __init__(self, tree: PrefixTree, first: int = 0, max_keys_kept: int | None = None) -> None:
        self.tree, self.first, self._max_keys_kept = tree, first, max_keys_kept or MAX_KEYS_KEPT
        self._blocks_by_window: dict[int | None, list[Block]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.window not in self._blocks_by_window:
            size = CPU_BLOCK_QUERIES if query.is_cpu else GPU_BLOCK_QUERIES
            self._blocks_by_window[scoring.window] = [
                _block(self.tree, self.first, start, min(start + size, len(self.tree)), scoring.window, query)
                for start in range(self.first, len(self.tree), size)
            ]
        blocks = self._blocks_by_window[scoring.window]
        return _BlockAttention.apply(query, key, value, blocks, scoring, self._max_keys_kept)


def visible(tree: PrefixTree, queries: Ints, keys: Ints) -> np.ndarray:
    """(queries, keys): whether the key is the query or one of its ancestors."""
    return (keys <= queries[:, None]) & (queries[:, None] < tree.subtree_ends[keys])


def additive_mask(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)


def _block(tree: PrefixTree, first: int, start: int, stop: int, window: int | None, like: Tensor) -> Block:
    queries = np.arange(start, stop)
    keys: Ints = np.flatnonzero(tree.subtree_ends[:stop] > start)
    seen = visible(tree, queries, keys)
    if window is not None:
        seen &= tree.positions[queries, None] - tree.positions[keys] < window
        in_reach = seen.any(axis=0)
        keys, seen = keys[in_reach], seen[:, in_reach]
    padding = -len(keys) % KEY_MULTIPLE
    keys, seen = np.pad(keys, (0, padding)), np.pad(seen, ((0, 0), (0, padding)))
    first_masked = int(seen.all(axis=0).argmin())
    mask = additive_mask(torch.as_tensor(seen[:, None, first_masked:], device=like.device), like.dtype)
    return Block(slice(start - first, stop - first), torch.as_tensor(keys, device=like.device), first_masked, mask)


def _weights(
    queries: Tensor, keys: Tensor, block: Block, scoring: Scoring, *, with_slope: bool
) -> tuple[Tensor, Tensor | None]:
    """The attention weights and, if asked for and there is one, the soft-cap's derivative."""
    scores = scoring.capped(torch.bmm(queries, keys.mT))
    slope = soft_cap_slope(scores, scoring.softcap) if with_slope and scoring.softcap else None
    scores.unflatten(1, (len(block.mask), -1))[..., block.first_masked :].add_(block.mask)
    return torch.softmax(scores, -1, out=scores), slope


class _BlockAttention(torch.autograd.Function):
    """Keys and values are handled side by side, as one tensor, so that a block gathers and scatters once."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scoring: Scoring, max_keys_kept: int
    ) -> Tensor:
        query, memory = query.contiguous(), torch.cat([key * scoring.scale, value])
        output, kept = _node_major_like(query), []
        may_keep = any(ctx.needs_input_grad) and query.is_cpu and scoring.softcap is None
        for block in blocks:
            queries = query[:, block.queries]
            keys, values = memory.index_select(1, block.keys).chunk(2)
            weights, _ = _weights(queries.flatten(1, 2), keys, block, scoring, with_slope=False)
            output[:, block.queries] = torch.bmm(weights, values).view_as(queries)
            kept.append(weights if may_keep and len(block.keys) <= max_keys_kept else None)
        ctx.save_for_backward(query, memory, *kept)
        ctx.blocks, ctx.scoring = blocks, scoring
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, memory, *kept = ctx.saved_tensors
        grad_output, grad_query = grad_output.contiguous(), _node_major_like(query)
        # A shared key collects a term from every block below it, too many to sum in bfloat16.
        grad_memory = torch.zeros_like(memory, dtype=torch.float32)
        for block, weights in zip(ctx.blocks, kept, strict=True):
            queries, grad = query[:, block.queries].flatten(1, 2), grad_output[:, block.queries].flatten(1, 2)
            seen, slope = memory.index_select(1, block.keys), None
            keys, values = seen.chunk(2)
            if weights is None:
                weights, slope = _weights(queries, keys, block, ctx.scoring, with_slope=True)
            grad_scores = torch._softmax_backward_data(torch.bmm(grad, values.mT), weights, -1, weights.dtype)
            if slope is not None:
                grad_scores *= slope
            grad_query[:, block.queries] = torch.bmm(grad_scores, keys).unflatten(1, (len(block.mask), -1))
            torch.bmm(grad_scores.mT, queries, out=keys)
            torch.bmm(weights.mT, grad, out=values)
            grad_memory.index_add_(1, block.keys, seen.float())
        grad_key, grad_value = grad_memory.to(memory.dtype).chunk(2)
        return grad_query, grad_key * ctx.scoring.scale, grad_value, None, None, None


def _node_major_like(query: Tensor) -> Tensor:
    """Laid out as the projections around attention want it, which saves them a copy."""
    return torch.empty_permuted(query.shape, (1, 0, 2, 3), dtype=query.dtype, device=query.device)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: BlockMask | None, **given: Any
) -> tuple[Tensor, None]:
    if attention_mask is None:
        return _by_attender(module, query, key, value, **given), None
    return flex.attend(query, key, value, attention_mask, given["scaling"], given.get("softcap")).transpose(1, 2), None


@torch.compiler.disable  # its loops follow each tree, so tracing them would recompile at every step
def _by_attender(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attender: Attender,
    scaling: float,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> Tensor:
    grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
    output = attender.attend(module.layer_idx, grouped, key[0], value[0], Scoring(scaling, softcap, sliding_window))
    return output.transpose(0, 1).flatten(1, 2)[None]


AttentionInterface.register(IMPLEMENTATION, _attention)
