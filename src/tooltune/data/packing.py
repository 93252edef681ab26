"""Checks and tokenizes chunks of rows, on every core, into the compact form that a build keeps on disk."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from tooltune.chat.conversation import Conversation
from tooltune.chat.template import CHATML, dity_template
from tooltune.chat.token_rows import Span, TokenRow, within_length
from tooltune.chat.tokenizer import ChatTokenizer
from tooltune.config import FormatSettings
from tooltune.data import split
from tooltune.data.reading import Chunk, Example, Ledger, chunks, read_chunk
from tooltune.data.sources import DataFile
from tooltune.errors import RowError

TOKENS = pa.schema(
    {"tokens": pa.large_list(pa.large_list(pa.int32())), "spans": pa.list_(pa.list_(pa.list_(pa.int32())))}
)
_NAMES = pa.list_(pa.string())
# `length` is in tokens or, without a tokenizer, in characters. `calls` has a list of tool names for each trained turn.
_FACTS = pa.schema({"line": pa.large_binary(), "length": pa.int64(), "tools": _NAMES, "calls": pa.list_(_NAMES)})
COLUMNS = pa.unify_schemas([TOKENS, _FACTS])

# Below this, starting other processes takes longer than the work.
MIN_PARALLEL_BYTES = 8 * 2**20


def spread[T, R](work: Callable[[T], R], parts: Iterable[T], on_every_core: bool) -> Iterator[R]:
    """In the order of `parts`."""
    if not on_every_core:
        return map(work, parts)
    from joblib import Parallel, delayed

    # Idle workers end soon, as training will want their memory.
    pool = Parallel(-1, return_as="generator", batch_size=1, idle_worker_timeout=10)
    return pool(delayed(_without_collection)(work, part) for part in parts)


def _without_collection[T, R](work: Callable[[T], R], part: T) -> R:
    """A part makes many objects and hardly a cycle, so they are collected once, after it."""
    gc.disable()
    try:
        return work(part)
    finally:
        gc.enable()


class Packed(NamedTuple):
    entries: list[split.Entry]
    columns: pa.RecordBatch
    ledger: Ledger


@dataclass(frozen=True)
class Packer:
    """Without a tokenizer, only the checks that hold for every model are made."""

    format: FormatSettings
    seed: int
    tokenizer: ChatTokenizer | None
    max_length: int

    def pack_files(self, files: Sequence[DataFile]) -> Iterator[Packed]:
        """In source order."""
        is_large = sum(file.path.stat().st_size for file in files) >= MIN_PARALLEL_BYTES
        return spread(self.pack, chunks(files), is_large)

    def pack(self, chunk: Chunk) -> Packed:
        ledger = Ledger()
        read = read_chunk(chunk, ledger)
        examples = list(tokenized(read, ledger, self.tokenizer, self.max_length) if self.tokenizer else read)
        conversations = [example.conversation for example in examples]
        facts = {
            "line": [json_line(conversation) for conversation in conversations],
            "length": list(map(self._length, examples)),
            "tools": [[tool.name for tool in conversation.tools] for conversation in conversations],
            "calls": [
                [[call.name for call in turn.calls] for turn in conversation.messages if turn.is_target]
                for conversation in conversations
            ],
        }
        columns = pa.record_batch(token_columns([example.token_rows for example in examples]) | facts, COLUMNS)
        return Packed(
            [split.entry(example, token_digest(example.token_rows), self.seed) for example in examples], columns, ledger
        )

    def _length(self, example: Example) -> int:
        if self.tokenizer:
            return max(len(row.tokens) for row in example.token_rows)
        return len(plain_text(example.conversation, self.format))


def json_line(conversation: Conversation) -> bytes:
    return msgspec.json.encode(conversation.to_openai(encode_arguments=True)) + b"\n"


def plain_text(conversation: Conversation, settings: FormatSettings) -> str:
    """Stands in for a row's tokens where no model is named."""
    return _plain_template(settings).render(**conversation.to_openai())


_plain_template = lru_cache(lambda settings: dity_template(CHATML, settings, {}))


def tokenized(
    examples: Iterable[Example], ledger: Ledger, tokenizer: ChatTokenizer, max_length: int
) -> Iterator[Example]:
    for example in examples:
        try:
            rows = tokenizer.tokenize(example.conversation)
        except RowError as error:
            ledger.note(example.file, example.row, "rejected", error.cause, error.detail)
            continue
        kept = within_length(rows, max_length)
        turns, kept_turns = (sum(len(row.spans) for row in part) for part in (rows, kept))
        if not kept:
            detail = f"its first reply ends at token {rows[0].spans[0].stop}, past the limit of {max_length}"
            ledger.note(example.file, example.row, "rejected", "too long", detail)
            continue
        if kept_turns < turns:
            detail = f"the last {turns - kept_turns} of {turns} assistant turns end past token {max_length}"
            ledger.note(example.file, example.row, "shortened", "too long", detail)
        yield replace(example, token_rows=kept)


def token_digest(rows: Sequence[TokenRow]) -> bytes:
    digest = xxhash.xxh3_128(repr([(len(row.tokens), *map(tuple, row.spans)) for row in rows]).encode())
    for row in rows:
        digest.update(row.tokens.tobytes())
    return digest.digest()


def token_columns(examples: Sequence[Sequence[TokenRow]]) -> dict[str, list[Any]]:
    return {
        "tokens": [[row.tokens for row in rows] for rows in examples],
        "spans": [[list(map(list, row.spans)) for row in rows] for rows in examples],
    }


def token_table(examples: Sequence[Sequence[TokenRow]]) -> pa.Table:
    return pa.table(token_columns(examples), TOKENS)


def token_rows(record: dict[str, Any]) -> list[TokenRow]:
    """One row of a token table."""
    return [
        TokenRow(np.array(tokens, np.int32), [Span(*span) for span in spans])
        for tokens, spans in zip(record["tokens"], record["spans"], strict=True)
    ]
