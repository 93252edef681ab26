"""On a CPU, runs two halves of a batch side by side, each on half of the threads.

Threads that share one pass wait for each other at every small operation, and for Python between them. Two passes of
their own keep them busy, which pays when the halves are even. A long prefix of all rows is computed before, as a trunk.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from tooltune.chat.prefix_tree import LabelledRow, PrefixTree, build_tree, families, shared_prompt
from tooltune.config import LoraSettings
from tooltune.model.attention import TreeAttender
from tooltune.model.trunk import MEMORY_FACTOR, Beyond, Trunk
from tooltune.training.batching import passes

# Lanes take about four fifths of the time for the same work, so the larger may have this share of the whole.
_MAX_SHARE = 0.6
# About the depth at which attention doubles the cost of a token.
_ATTENTION_DEPTH = 1000
# A shorter prefix is cheaper to compute in each lane than in a pass of its own.
MIN_TRUNK = 256
# Beyond a trunk one more pass costs little, and a small one stays in cache.
_BRANCH_TOKENS = 768


class Plan(NamedTuple):
    lanes: list[list[PrefixTree]]  # the passes of each
    trunk: PrefixTree | None = None  # with which every pass begins

    @property
    def shared(self) -> int:
        return len(self.trunk or ())

    @property
    def nodes(self) -> int:
        return self.shared + sum(len(tree) - self.shared for lane in self.lanes for tree in lane)

    def nodes_held(self, tree: PrefixTree) -> int:
        """The size of a lone pass that takes as much memory as is held while `tree` is computed."""
        if not self.trunk:
            return len(self.lanes) * len(tree)
        beyond = sum(max(map(len, lane)) - self.shared for lane in self.lanes)
        return MEMORY_FACTOR * (self.shared + beyond)


def can_serve(adapter: LoraSettings) -> bool:
    """Dropout's random numbers belong to one thread."""
    return not adapter.lora_dropout and torch.get_num_threads() > 1


def plan(rows: Sequence[LabelledRow], max_tokens: int) -> Plan:
    """Two lanes where that is faster, else one."""
    whole, prompt = passes(rows, max_tokens), shared_prompt(rows)
    trunk = prompt if len(prompt) >= MIN_TRUNK else None
    once = _cost([trunk]) if trunk else 0

    def own_cost(trees: list[PrefixTree]) -> float:
        return _cost(trees) - len(trees) * once

    halves: list[list[LabelledRow]] = [[], []]
    loads = [0.0, 0.0]
    costs = [(own_cost([build_tree(family)]), family) for family in families(rows)]
    for cost, family in sorted(costs, key=lambda pair: -pair[0]):
        lighter = loads.index(min(loads))
        halves[lighter] += family
        loads[lighter] += cost
    budget = min(max_tokens // 2, _BRANCH_TOKENS) if trunk else max_tokens // 2
    split = Plan([passes(half, budget) for half in halves], trunk)
    # Two passes are in memory at once, so neither may be much over its half of the budget.
    fits = all(len(tree) - split.shared <= 0.6 * max_tokens for lane in split.lanes for tree in lane)
    is_faster = max(map(own_cost, split.lanes)) < _MAX_SHARE * (_cost(whole) - once)
    return split if all(halves) and fits and is_faster else Plan([whole])


def _cost(trees: list[PrefixTree]) -> float:
    return sum(len(tree) + float(tree.positions.sum()) / _ATTENTION_DEPTH for tree in trees)


class Lanes:
    def __init__(self) -> None:
        self._threads = torch.get_num_threads()
        self._helper = ThreadPoolExecutor(1, initializer=_use_threads, initargs=(self._threads // 2,))

    def backward(
        self, plan: Plan, loss_of: Callable[[PrefixTree, TreeAttender | None], Tensor], weights: list[Tensor]
    ) -> Tensor:
        """Adds the gradients to `weights`, in an order that does not depend on timing, and returns the loss."""
        trunk = Trunk(plan.trunk) if plan.trunk else None
        if trunk:
            loss_of(trunk.tree, trunk)
        inputs = [*weights, *(trunk.leaves if trunk else ())]

        def run(trees: list[PrefixTree]) -> list[Tensor]:
            totals = [torch.zeros(()), *map(torch.zeros_like, inputs)]
            for tree in trees:
                loss = loss_of(tree, Beyond(tree, trunk) if trunk else None)
                torch._foreach_add_(totals, [loss.detach(), *torch.autograd.grad(loss, inputs)])
            return totals

        # One lane stays on this thread, where it reuses the memory of the batches that are not split.
        _use_threads(self._threads // 2)
        try:
            helped = self._helper.submit(run, plan.lanes[1])
            loss, *gradients = map(torch.add, run(plan.lanes[0]), helped.result(), strict=True)
        finally:
            _use_threads(self._threads)
        gradients, of_leaves = gradients[: len(weights)], gradients[len(weights) :]
        if trunk:
            torch._foreach_add_(gradients, list(trunk.gradients(weights, of_leaves)))
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        return loss


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first use of torch sets the default, which would undo the next line
    torch.set_num_threads(count)
