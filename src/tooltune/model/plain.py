"""Loss and greedy decoding by transformers alone: the tree's reference, and the path for other models."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from tooltune.chat.prefix_tree import Ints, LabelledRow
from tooltune.chat.token_rows import Span, TokenRow


def row_losses(model: Any, row: LabelledRow) -> Tensor:
    """Of each trained token."""
    tokens, predictors, targets = (
        torch.tensor(values, dtype=torch.int64, device=model.device)
        for values in (row.context, row.predictors, row.labels[row.predictors + 1])
    )
    logits = model(input_ids=tokens[None], use_cache=False, logits_to_keep=predictors).logits[0]
    return cross_entropy(logits.float(), targets, reduction="none")


def generate(model: Any, prompts: Sequence[Ints], stop_ids: Collection[int], max_tokens: int) -> list[list[int]]:
    """One batch. Each reply ends with its stop token, if it reached one."""
    rows = [torch.tensor(prompt, dtype=torch.int64, device=model.device) for prompt in prompts]
    tokens, mask = (pad_sequence(part, True, padding_side="left") for part in (rows, list(map(torch.ones_like, rows))))
    # The model's own settings may hold a repetition penalty.
    model.generation_config = GenerationConfig(eos_token_id=list(stop_ids), pad_token_id=min(stop_ids))
    output = model.generate(input_ids=tokens, attention_mask=mask, max_new_tokens=max_tokens, do_sample=False)
    replies = output[:, tokens.shape[1] :].tolist()
    return [reply[: next((at + 1 for at, token in enumerate(reply) if token in stop_ids), None)] for reply in replies]


@torch.no_grad()
def greedy_replies(
    model: Any, rows: Sequence[TokenRow], stop_ids: Collection[int], max_tokens: Callable[[int, Span], int]
) -> Iterator[tuple[int, float, list[int]]]:
    """As `decoding.greedy_replies`."""
    turns = count()
    for index, row in enumerate(rows):
        losses = row_losses(model, row.labelled()).split([span.stop - span.start for span in row.spans])
        for span, own in zip(row.spans, losses, strict=True):
            (reply,) = generate(model, [row.tokens[: span.start]], stop_ids, max_tokens(index, span))
            yield next(turns), own.sum().item(), reply
