"""The prefix that all passes of a batch share, computed once for them all.

The passes read its keys and values as leaves. Their gradients are summed, and go back through the prefix in one pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tooltune.chat.prefix_tree import PrefixTree
from tooltune.model.attention import Scoring, TreeAttender

# Few nodes are in memory at once, so blocks this deep can still keep their weights for the backward pass.
_MAX_KEYS_KEPT = 2560
MEMORY_FACTOR = 2  # about what that does to the memory of a node


class Trunk(TreeAttender):
    """Attends over `tree`, a single path, and keeps each layer's keys and values."""

    def __init__(self, tree: PrefixTree) -> None:
        super().__init__(tree, 0, _MAX_KEYS_KEPT)
        self._states: list[Tensor] = []
        self.leaves: list[Tensor] = []  # in float32, as their gradients are sums of many terms

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if layer == len(self._states):  # a recomputed layer comes a second time
            self._states.append(torch.stack([key, value]))
            self.leaves.append(self._states[-1].detach().float().requires_grad_())
        return super().attend(layer, query, key, value, scoring)

    def gradients(self, weights: list[Tensor], of_leaves: Sequence[Tensor]) -> Sequence[Tensor]:
        """What `weights` get through the prefix."""
        # No adapter may lie before the first layer's keys.
        pairs = [(state, grad) for state, grad in zip(self._states, of_leaves, strict=True) if state.requires_grad]
        states, grads = [state for state, _ in pairs], [grad.to(state.dtype) for state, grad in pairs]
        return torch.autograd.grad(states, weights, grads, materialize_grads=True)


class Beyond(TreeAttender):
    """For the nodes of `tree` after those of `trunk`, with which it begins."""

    def __init__(self, tree: PrefixTree, trunk: Trunk) -> None:
        super().__init__(tree, len(trunk.tree), _MAX_KEYS_KEPT)
        self._leaves = trunk.leaves

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        keys, values = self._leaves[layer].to(key.dtype)
        return super().attend(layer, query, torch.cat([keys, key], 1), torch.cat([values, value], 1), scoring)
