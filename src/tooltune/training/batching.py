"""Turns the rows of a step into this rank's batch, and a batch into forward passes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tooltune.chat.prefix_tree import IGNORED, LabelledRow, PrefixTree, build_tree, split_by_budget
from tooltune.data.packing import token_rows

FILLER = LabelledRow(np.zeros(2, np.int32), np.full(2, IGNORED, np.int32))  # trains nothing


@dataclass(frozen=True)
class RankCollator:
    """Takes the batch of all ranks and returns this rank's share as plain padded rows.

    Accelerate's own sharding fills an epoch's last batch with repeated rows, so that the result would depend on the
    number of ranks. Here a rank with no row gets one that trains nothing.
    """

    rank: int = 0
    world_size: int = 1

    def __call__(self, records: list[dict[str, Any]]) -> dict[str, Tensor]:
        share = records[self.rank :: self.world_size]
        return padded([row.labelled() for record in share for row in token_rows(record)] or [FILLER])


def padded(rows: Sequence[LabelledRow]) -> dict[str, Tensor]:
    def stacked(arrays: list[np.ndarray], value: int) -> Tensor:
        return pad_sequence([torch.from_numpy(array).long() for array in arrays], True, value)

    return {
        "input_ids": stacked([row.tokens for row in rows], 0),
        "labels": stacked([row.labels for row in rows], IGNORED),
        "attention_mask": stacked([np.ones_like(row.tokens) for row in rows], 0),
    }


def padded_passes(batch: dict[str, Tensor], max_tokens: int) -> list[dict[str, Tensor]]:
    """For the plain path: rows of like length together, as many as fit with their padding."""
    lengths, order = batch["attention_mask"].sum(1).sort(descending=True, stable=True)
    groups, start = [], 0
    while start < len(order):
        width = int(lengths[start])
        chosen = order[start : start + max(1, max_tokens // width)]
        groups.append({name: values[chosen, :width] for name, values in batch.items()})
        start += len(chosen)
    return groups


def rows_of(batch: dict[str, Tensor]) -> list[LabelledRow]:
    """Padding follows a row's last trained token, so it never enters a tree."""
    return list(map(LabelledRow, batch["input_ids"].cpu().numpy(), batch["labels"].cpu().numpy(), strict=True))


def passes(rows: Sequence[LabelledRow], max_tokens: int) -> list[PrefixTree]:
    return [build_tree([rows[index] for index in group]) for group in split_by_budget(rows, max_tokens)]


def even_passes(rows: Sequence[LabelledRow], max_tokens: int) -> list[PrefixTree]:
    """As many as `passes`, of about one size. A short last pass would keep a GPU waiting for its kernel launches."""
    count, budgets = len(split_by_budget(rows, max_tokens)), range(max_tokens, 0, -(1 + max_tokens // 32))[::-1]
    least = bisect_left(budgets, True, key=lambda budget: len(split_by_budget(rows, budget)) <= count)
    return passes(rows, budgets[least])
