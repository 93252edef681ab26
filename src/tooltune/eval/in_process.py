"""Scores a model that is loaded in this process."""

from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

from tooltune.chat.conversation import JsonObject
from tooltune.chat.prefix_tree import split_by_budget
from tooltune.chat.token_rows import Span
from tooltune.chat.tokenizer import ChatTokenizer
from tooltune.config import Recipe
from tooltune.eval.predictions import Key, Tokenized
from tooltune.model import decoding, plain
from tooltune.model.scoring_model import load_for_scoring
from tooltune.model.tree_forward import is_on_tree
from tooltune.model_files import ModelFiles

_CACHE_BYTES = 2**30  # of keys and values, up to which a small model's pass grows


def predict_from_files(
    files: ModelFiles,
    adapter: Path | None,
    tokenizer: ChatTokenizer,
    recipe: Recipe,
    rows: Sequence[Tokenized],
    done: Container[Key],
) -> Iterator[JsonObject]:
    model = load_for_scoring(files, adapter, recipe.training, may_quantize=recipe.model.quantization == "nf4")
    return predict(model, tokenizer, rows, recipe.eval.max_new_tokens, recipe.training.max_tokens_per_pass, done)


def predict(
    model: Any,
    tokenizer: ChatTokenizer,
    rows: Sequence[Tokenized],
    max_new_tokens: int,
    max_tokens_per_pass: int,
    done: Container[Key] = (),
    calls_only: bool = False,
) -> Iterator[JsonObject]:
    """With `calls_only`, the turns where no call is due give their loss and are not decoded."""
    greedy_replies = decoding.greedy_replies if is_on_tree(model) else plain.greedy_replies
    context = getattr(model.config, "max_position_embeddings", 2**31)

    def run_pass(group: list[Tokenized]) -> Iterator[JsonObject]:
        def max_tokens(place: int, span: Span) -> int:
            case = group[place][0]
            if calls_only and not case.conversation.messages[span.message].calls:
                return 1
            return min(case.token_limit(span.message, span.stop - span.start, max_new_tokens), context - span.start)

        turns = [(case, span) for case, row in group for span in row.spans]
        for turn, loss, tokens in greedy_replies(model, [row for _, row in group], tokenizer.stop_ids, max_tokens):
            case, span = turns[turn]
            measured = {} if case.own_rule else {"loss": loss, "tokens": span.stop - span.start}
            yield case.prediction(span.message, tokenizer.read_reply(tokens)) | measured

    # A continued evaluation makes the same passes.
    for indices in split_by_budget([row.labelled() for _, row in rows], _pass_tokens(model, max_tokens_per_pass)):
        group = [rows[index] for index in indices]
        if not all(case.key(span.message) in done for case, row in group for span in row.spans):
            yield from run_pass(group)


def _pass_tokens(model: Any, in_training: int) -> int:
    """More than in training, as no activations are kept. Each pass waits for its longest reply, so few are faster."""
    if not is_on_tree(model):
        return 2 * in_training
    cache_bytes = sum(2 * layer.self_attn.k_proj.out_features for layer in model.model.layers) * model.dtype.itemsize
    return min(max(2 * in_training, _CACHE_BYTES // int(cache_bytes)), 8 * in_training)
