"""A batch of token rows as a trie, so that each distinct prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]

IGNORED = -100  # transformers' label for a token that is not trained


class LabelledRow(NamedTuple):
    """`labels[i]` is `tokens[i]` where that token is trained, else `IGNORED`."""

    tokens: Ints
    labels: Ints

    @property
    def predictors(self) -> Ints:
        """The positions whose output predicts a trained token."""
        return np.flatnonzero(self.labels[1:] != IGNORED)

    @property
    def context(self) -> Ints:
        """The tokens that the model must read; those after the last predictor affect no loss."""
        return self.tokens[: self.predictors.max(initial=0) + 1]


@dataclass(frozen=True)
class PrefixTree:
    """The trie's nodes in depth-first order. Node `j` sees node `i` exactly when `i <= j < subtree_ends[i]`."""

    tokens: Ints
    positions: Ints
    subtree_ends: Ints
    paths: list[Ints]  # each row's nodes, in the order the rows were given
    predictors: Ints  # with `targets`, one (node, next token) pair per trained token, row after row
    targets: Ints

    def __len__(self) -> int:
        return len(self.tokens)


def build_tree(rows: Sequence[LabelledRow]) -> PrefixTree:
    contexts = [row.context for row in rows]
    paths: list[Ints] = [np.empty(0, np.int64)] * len(rows)
    tokens, positions, subtree_ends = np.empty((3, sum(map(len, contexts))), np.int64)
    size, path = 0, paths[0]
    for index, shared in _depth_first(contexts):
        context = contexts[index]
        end = size + len(context) - shared
        tokens[size:end] = context[shared:]
        positions[size:end] = np.arange(shared, len(context))
        path = paths[index] = np.concatenate([path[:shared], np.arange(size, end)])
        subtree_ends[path] = size = end
    return PrefixTree(
        tokens[:size],
        positions[:size],
        subtree_ends[:size],
        paths,
        predictors=np.concatenate([path[row.predictors] for row, path in zip(rows, paths, strict=True)]),
        targets=np.concatenate([row.labels[row.predictors + 1] for row in rows]).astype(np.int64),
    )


def split_by_budget(rows: Sequence[LabelledRow], max_nodes: int) -> list[list[int]]:
    """Row indices in groups, neighbours in the trie together.

    A group has at most `max_nodes` nodes beyond the prefix that all of its rows share. Any one of them needs that
    prefix, and counting it would end the sharing just where a long tool listing makes it worth most.
    """
    contexts = [row.context for row in rows]
    groups: list[list[int]] = []
    size = common = 0
    for index, shared in _depth_first(contexts):
        size, common = size + len(contexts[index]) - shared, min(common, shared)
        if not groups or size - common > max_nodes:
            groups.append([])
            size = common = len(contexts[index])
        groups[-1].append(index)
    return groups


def shared_prompt(rows: Sequence[LabelledRow]) -> PrefixTree:
    """The nodes that all rows begin with, up to the first that predicts a trained token."""
    shared = [shared for _, shared in _depth_first([row.context for row in rows])[1:]]
    size = min(*shared, *(int(row.predictors.min(initial=len(row.context) - 1)) for row in rows)) if shared else 0
    path = np.arange(size)
    return PrefixTree(rows[0].tokens[:size].astype(np.int64), path, np.full(size, size), [path], path[:0], path[:0])


def families(rows: Sequence[LabelledRow]) -> list[list[LabelledRow]]:
    """Groups the rows that share a third or more beyond the prefix of all, as those with one listing of tools do."""
    visits = _depth_first([row.context for row in rows])
    common = min((shared for _, shared in visits[1:]), default=0)
    groups: list[list[LabelledRow]] = []
    for index, shared in visits:
        if not groups or 3 * (shared - common) <= len(rows[index].context) - common:
            groups.append([])
        groups[-1].append(rows[index])
    return groups


def _depth_first(contexts: Sequence[Ints]) -> list[tuple[int, int]]:
    """Each context's index in sorted order, with the length of the prefix it shares with the one before."""
    order = sorted(range(len(contexts)), key=lambda index: contexts[index].astype(np.int32).tobytes())
    visits = []
    previous: Ints = np.empty(0, np.int64)
    for index in order:
        context = contexts[index]
        overlap = min(len(previous), len(context))
        differences = np.flatnonzero(previous[:overlap] != context[:overlap])
        visits.append((index, int(differences.min(initial=overlap))))
        previous = context
    return visits
