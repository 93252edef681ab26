"""Greedy decoding that starts where the model first leaves the reference.

One pass over the tree gives the loss and the likeliest token at each place of each reference turn. Up to the first
place where the two differ, greedy decoding would have written the reference, so only the rest is decoded: all turns
in one batch, over the keys and values that the pass left behind.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tooltune.chat.prefix_tree import build_tree
from tooltune.chat.token_rows import Span, TokenRow
from tooltune.model.branches import Branches, Recorder
from tooltune.model.tree_forward import final_states


@torch.no_grad()
def greedy_replies(
    model: Any, rows: Sequence[TokenRow], stop_ids: Collection[int], max_tokens: Callable[[int, Span], int]
) -> Iterator[tuple[int, float, list[int]]]:
    """As each reply ends: its span's place among all rows' spans, the span's summed loss, and the reply's tokens.

    `max_tokens` takes a row's index and one of its spans.
    """
    tree = build_tree([row.labelled() for row in rows])
    recorder = Recorder(tree)
    token_losses, likeliest = (values.cpu().numpy() for values in model(tree=tree, attender=recorder))

    losses, replies, limits, roots, first = [], [], [], [], 0
    for index, row in enumerate(rows):
        for span in row.spans:
            pairs = slice(first, first + span.stop - span.start)
            losses.append(float(token_losses[pairs].sum(dtype=np.float64)))
            limits.append(max_tokens(index, span))
            differences = np.flatnonzero(likeliest[pairs] != tree.targets[pairs])
            last = first + min(int(differences.min(initial=span.stop - span.start - 1)), limits[-1] - 1)
            replies.append(likeliest[first : last + 1].tolist())
            roots.append(int(tree.predictors[last]))
            first = pairs.stop

    def is_open(turn: int) -> bool:
        return replies[turn][-1] not in stop_ids and len(replies[turn]) < limits[turn]

    def ended(turns: Iterable[int]) -> list[tuple[int, float, list[int]]]:
        return [(turn, losses[turn], replies[turn]) for turn in turns if not is_open(turn)]

    yield from ended(range(len(roots)))
    branches = Branches(recorder, {turn: root for turn, root in enumerate(roots) if is_open(turn)})
    while turns := branches.advance(is_open):
        tokens = torch.tensor([replies[turn][-1] for turn in turns])
        hidden = final_states(model, tokens, branches.positions, branches)
        chosen = model.lm_head(hidden).float().argmax(-1).tolist()  # a soft-cap keeps the order
        for turn, token in zip(turns, chosen, strict=True):
            replies[turn].append(token)
        yield from ended(turns)
