"""Applies a plan to a build's training rows.

A refusal is stored with the row whose listing it borrows. The two are then in one step, where the prefix tree computes
that listing once.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from random import Random

import msgspec
import pyarrow as pa
from tqdm import tqdm

from tooltune.chat.conversation import Conversation
from tooltune.chat.token_rows import TokenRow
from tooltune.config import AugmentSettings
from tooltune.data.augment.masking import masked
from tooltune.data.augment.plan import Plan
from tooltune.data.augment.pool import Pool
from tooltune.data.build import BuiltData
from tooltune.data.checks import checked
from tooltune.data.packing import COLUMNS, Packer, json_line, spread, token_columns, token_digest, token_rows
from tooltune.data.reading import read_conversation
from tooltune.errors import RowError

# Rows draw on this many neighbours at most, which bounds memory and lets each core take a pool.
_POOL_ROWS = 2500


@contextmanager
def augmented(built: BuiltData, settings: AugmentSettings, packer: Packer) -> Iterator[BuiltData]:
    plan = Plan.of(built, settings)
    if not plan.changes_rows:
        yield replace(built, augmentation={"plan": plan.describe(), "made": {}})
        return
    pools, made = -(-len(built.train) // _POOL_ROWS), Counter[str]()
    digests: list[bytes] = []
    with tempfile.TemporaryFile() as spool:
        with (
            pa.ipc.new_stream(spool, COLUMNS) as writer,
            tqdm(desc="Augmenting", total=len(built.train), unit=" rows", delay=2, leave=False) as progress,
        ):
            for columns, own_digests, counts in spread(_Maker(plan, packer).make, _pools(built, pools), pools > 1):
                writer.write_batch(columns)
                digests += own_digests
                made += counts
                progress.update(len(columns))
            for batch in built.columns(built.validation):
                writer.write_batch(batch)
        train = [entry._replace(token_digest=digest) for entry, digest in zip(built.train, digests, strict=True)]
        account = {"plan": plan.describe(), "made": dict(sorted(made.items()))}
        yield BuiltData(train, built.validation, built.ledger, spool, train + built.validation, account)


def describe(built: BuiltData) -> str:
    assert built.augmentation
    plan, made = built.augmentation["plan"], built.augmentation["made"]
    counts = ", ".join(f"{name} {count}" for name, count in made.items())
    lacks_refusals = "refusals" in plan and "refusals" not in made
    return (
        f"{plan}."
        + (f" Rows made: {counts}." if made else "")
        + (" No refusal could be made; if the language was not known, set augment.refusal." if lacks_refusals else "")
    )


def _pools(built: BuiltData, count: int) -> Iterator[pa.RecordBatch]:
    """Of like size, so that the last is not too small to draw from."""
    size, waiting = -(-len(built.train) // count), COLUMNS.empty_table()
    for batch in built.columns(built.train):
        waiting = pa.concat_tables([waiting, pa.Table.from_batches([batch])])
        while len(waiting) >= size:
            yield pa.concat_batches(waiting[:size].to_batches())
            waiting = waiting[size:]
    if len(waiting):
        yield pa.concat_batches(waiting.to_batches())


@dataclass(frozen=True)
class _Maker:
    plan: Plan
    packer: Packer

    def make(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, list[bytes], Counter[str]]:
        lines, counts = batch["line"].to_pylist(), Counter[str]()
        rows = [read_conversation(msgspec.json.decode(line))[1] for line in lines]
        pool, sequences = Pool(rows, self.plan.settings.refusal), []
        for index, row in enumerate(rows):
            changed, refusal, changes = self._variants(pool, index, row, b"%d %s" % (self.packer.seed, lines[index]))
            if tokens := changes and self._tokens(changed):
                lines[index] = json_line(changed)
                counts.update(changes)
            else:
                tokens = token_rows(batch.select(["tokens", "spans"]).slice(index, 1).to_pylist()[0])
            if refusal and (declining := self._tokens(refusal)):
                tokens += declining
                lines[index] += json_line(refusal)
                counts["refusals"] += 1
            sequences.append(tokens)
        longest = [max(len(one.tokens) for one in own) for own in sequences]
        remade = token_columns(sequences) | {"line": lines, "length": longest}
        columns = pa.record_batch({name: remade.get(name, batch[name]) for name in COLUMNS.names}, COLUMNS)
        return columns, list(map(token_digest, sequences)), counts

    def _variants(
        self, pool: Pool, index: int, row: Conversation, seed: bytes
    ) -> tuple[Conversation, Conversation | None, list[str]]:
        """The changed row, its refusal, and the names of the changes."""
        shares, changes = self.plan.shares_for(tool.name for tool in row.tools), []
        # Repeats have a generator of their own, so that their share changes nothing else about a row.
        random, repeating = Random(seed), Random(b"repeats " + seed)
        distracts, refuses, masks, reorders = (
            random.random() < share
            for share in (shares.distractors, shares.refusals, shares.mask_names, shares.reorder)
        )

        def keep(name: str, changed: Conversation) -> Conversation:
            if changed != row:
                changes.append(name)
            return changed

        if distracts:
            count = random.randint(1, self.plan.settings.max_distractors)
            row = keep("distractors", pool.with_distractors(index, count, random))
        if reorders:
            row = keep("reorder", replace(row, tools=tuple(random.sample(row.tools, len(row.tools)))))
        refusal = pool.refusal(index, row.tools, random) if refuses else None
        if repeating.random() < shares.repeats:
            row = keep("repeats", pool.with_repeats(index, row, repeating))
        if masks:
            row = keep("mask_names", masked(row, random))
        if not refusal:
            return row, None, changes
        listing = tuple(tool for place, tool in enumerate(row.tools) if place not in refusal.withheld)
        return row, Conversation(refusal.messages, listing), changes

    def _tokens(self, row: Conversation) -> list[TokenRow]:
        """Empty if the row fails a check, or does not fit whole."""
        assert self.packer.tokenizer
        try:
            sequences = self.packer.tokenizer.tokenize(checked(row))
        except RowError:
            return []
        return sequences if all(len(one.tokens) <= self.packer.max_length for one in sequences) else []
