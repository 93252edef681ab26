"""Decodes one reply at a time. The keys and values of the last sequence are kept for what the next one shares."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import llguidance
import numpy as np
import torch
from transformers import DynamicCache

from tooltune.chat.drafts import Drafter
from tooltune.chat.tokenizer import ChatTokenizer
from tooltune.config import TrainingSettings
from tooltune.errors import UserError
from tooltune.model import loading, lora
from tooltune.model_files import ModelFiles

_PREFILL_TOKENS = 1024  # at a time, since Gemma-2's attention holds a score for every pair
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


class Session:
    def __init__(self, files: ModelFiles, adapter: Path | None, tokenizer: ChatTokenizer) -> None:
        settings = TrainingSettings()
        self.model = loading.load_base(files, loading.choose_dtype(settings), loading.choose_device(settings))
        if adapter:
            lora.load_adapter(self.model, adapter)
        self.model.eval()
        self._tokenizer, self._cached = tokenizer, list[int]()
        # A recurrent layer's state cannot be cut back, so such a model gets no drafts and reads each prompt anew.
        self._can_rewind = set(getattr(self.model.config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        self._cache = self._empty_cache()

    @torch.inference_mode()
    def generate(
        self,
        prompt: list[int],
        max_tokens: int,
        grammar: str | None,
        temperature: float,
        seed: int | None,
        outlines: Sequence[int] = (),
    ) -> list[int]:
        """The reply ends with its stop token, if it reached one.

        Each pass also reads a draft of the next tokens. Every token is still the model's own choice; while that is the
        draft's, the scores for the following one are already at hand.
        """
        matcher, random, reply = grammar and self._matcher(grammar), np.random.default_rng(seed), list[int]()
        drafter = Drafter(prompt, outlines)
        if not self._can_rewind:
            self._cached = []

        def choose(scores: np.ndarray) -> int:
            if temperature:  # with Gumbel noise, the highest score is a sample
                noise = random.standard_exponential(len(scores), np.float32)
                scores = scores / temperature - np.log(noise + 1e-30)
            if matcher:
                scores[np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(scores)] == 0] = -np.inf
            token = int(scores.argmax())
            if matcher and not matcher.consume_token(token):
                raise UserError(f"Constrained decoding failed: {matcher.get_error().splitlines()[0]}")
            return token

        while len(reply) < max_tokens:
            draft = drafter.after(reply)[: max_tokens - len(reply) - 1] if self._can_rewind else []
            all_scores = self._advance(self._rewind(prompt + reply) + draft, len(draft) + 1)
            for scores, guess in zip_longest(all_scores, draft):
                reply.append(choose(scores))
                if reply[-1] in self._tokenizer.stop_ids:
                    return reply
                if reply[-1] != guess:
                    break
        return reply

    def _empty_cache(self) -> DynamicCache:
        """Given no config, it keeps every position even for windowed layers, and so can be cut back."""
        return DynamicCache(config=None if self._can_rewind else self.model.config)

    def _rewind(self, prompt: list[int]) -> list[int]:
        """Returns the tokens that the cache lacks; at least one, for its logits."""
        pairs = enumerate(zip(self._cached, prompt[:-1], strict=False))
        shared = next((place for place, (old, new) in pairs if old != new), min(len(self._cached), len(prompt) - 1))
        if not shared:
            self._cache = self._empty_cache()
        elif shared < len(self._cached):
            self._cache.crop(shared - len(self._cached))
        del self._cached[shared:]
        return prompt[shared:]

    def _advance(self, tokens: Sequence[int], scored: int) -> np.ndarray:
        """The scores that follow each of the last `scored` tokens."""
        before, self._cached = self._cached, []  # an interrupted pass leaves the layers' caches uneven
        on_device = partial(torch.tensor, device=self.model.device)
        # Given a count, transformers slices the states, and torch then copies the whole head to multiply them.
        last = on_device(range(-scored, 0))
        for stop in reversed(range(len(tokens), 0, -_PREFILL_TOKENS)):
            part = on_device([tokens[max(0, stop - _PREFILL_TOKENS) : stop]])
            logits = self.model(input_ids=part, cache=self._cache, use_cache=True, logits_to_keep=last[-stop:]).logits
        self._cached = [*before, *tokens]
        return logits[0].float().cpu().numpy()

    def _matcher(self, grammar: str) -> Any:
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise UserError(f"The schema cannot be enforced: {matcher.get_error().splitlines()[0]}")
        return matcher

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        size = max(self.model.config.vocab_size, self._tokenizer.backend.get_vocab_size())
        return llguidance.LLTokenizer(self._tokenizer.backend.to_str(), size, self._tokenizer.turn_end_id)
