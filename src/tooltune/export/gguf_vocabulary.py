"""A tokenizer as GGUF metadata, straight from `tokenizer.json`."""

import json
import re
from dataclasses import dataclass

from gguf import GGUFWriter, TokenType

from tooltune.chat.conversation import JsonObject
from tooltune.chat.splitting import SENTENCEPIECE, splitting_name
from tooltune.chat.tokenizer import ChatTokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: ChatTokenizer
    spec: JsonObject
    pre_tokenizer: str  # llama.cpp's name for the rules that split text before merging

    @classmethod
    def of(cls, tokenizer: ChatTokenizer) -> Vocabulary:
        name = splitting_name(tokenizer.backend)
        assert name, "an unknown tokenizer is refused before the export starts"
        return cls(tokenizer, json.loads(tokenizer.backend.to_str()), name)

    def write(self, writer: GGUFWriter, size: int) -> None:
        """`size` is the number of embeddings, which may exceed the number of tokens."""
        is_sentencepiece = self.pre_tokenizer == SENTENCEPIECE
        tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
        for text, index in self.spec["model"]["vocab"].items():
            tokens[index] = text
            types[index] = TokenType.BYTE if is_sentencepiece and _BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL
        for token in self.spec["added_tokens"]:
            index, text = token["id"], token["content"]
            tokens[index] = text
            if token["special"]:
                types[index] = TokenType.CONTROL
            else:
                # Runs of spaces must come about by merging, as they do in the tokenizer that training used.
                types[index] = TokenType.USER_DEFINED if text.strip("▁") else TokenType.NORMAL

        writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        merges = self.spec["model"]["merges"]
        if is_sentencepiece:
            # llama.cpp merges the pair whose result scores highest, so a token's score is minus its first merge's rank.
            ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        else:
            writer.add_token_merges([f"{left} {right}" for left, right in merges])
        self._write_special_tokens(writer)

    def _write_special_tokens(self, writer: GGUFWriter) -> None:
        template = self.tokenizer.template
        named = {key: self.tokenizer.backend.token_to_id(text) for key, text in template.special_tokens.items()}
        adders = {
            "bos_token": writer.add_bos_token_id,
            "pad_token": writer.add_pad_token_id,
            "unk_token": writer.add_unk_token_id,
        }
        for key, add in adders.items():
            if (token_id := named.get(key)) is not None:
                add(token_id)
        writer.add_eos_token_id(self.tokenizer.turn_end_id)
        writer.add_eot_token_id(self.tokenizer.turn_end_id)
        # llama.cpp takes the template's BOS off before it adds its own.
        writer.add_add_bos_token(template.turns.opens_with_bos)
        writer.add_add_eos_token(False)
        writer.add_add_space_prefix(False)
        writer.add_chat_template(template.source)
