"""A recipe's sources, read, tokenized and split."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, get_args

import pyarrow as pa
from tqdm import tqdm

from tooltune.chat.conversation import JsonObject
from tooltune.config import DataSettings, Recipe
from tooltune.data import sources, split
from tooltune.data.packing import COLUMNS, Packer
from tooltune.data.reading import Ledger, Outcome
from tooltune.data.sources import DataFile
from tooltune.data.split import Entry
from tooltune.errors import UserError
from tooltune.model_files import ModelFiles


@dataclass(frozen=True)
class Inputs:
    train: list[DataFile]
    validation: list[DataFile]
    unsplit: set[str]  # names of the training files that a seeded share is held out from

    @classmethod
    def locate(cls, settings: DataSettings) -> Inputs:
        given = [sources.locate(source, for_validation=True) for source in settings.sources("validation")]
        inputs = cls([], [file for files in given for file in files.main], set())
        for files in map(sources.locate, settings.sources("train")):
            inputs.train.extend(files.main)
            if not given:
                inputs.validation.extend(files.own_validation)
                inputs.unsplit.update(file.name for file in files.main if not files.own_validation)
        return inputs

    @property
    def paths(self) -> list[Path]:
        """Every file that is read."""
        files = self.train + self.validation
        return list(dict.fromkeys(path for file in files for path in (file.path, file.tools_path) if path))


@dataclass(frozen=True)
class BuiltData:
    train: list[Entry]
    validation: list[Entry]
    ledger: Ledger
    _spool: IO[bytes]  # the columns of every usable row
    _spooled: list[Entry]
    augmentation: JsonObject | None = None  # the plan in words, and how many rows each augmentation made

    def columns(self, entries: Sequence[Entry]) -> Iterator[pa.RecordBatch]:
        """Of these rows, in source order."""
        wanted, start = set(map(id, entries)), 0
        self._spool.seek(0)
        for batch in pa.ipc.open_stream(self._spool):
            mask = [id(entry) in wanted for entry in self._spooled[start : start + len(batch)]]
            start += len(batch)
            if any(mask):
                yield batch if all(mask) else batch.filter(pa.array(mask))

    def counts(self) -> JsonObject:
        """`rows` is the sum of all the others but `shortened`, whose rows are in `train` or `validation`."""
        outcomes = {outcome: len(self.ledger.of(outcome)) for outcome in get_args(Outcome)}
        return {"rows": self.ledger.rows_read, "train": len(self.train), "validation": len(self.validation), **outcomes}

    def describe(self) -> str:
        counts = self.counts()
        shortened = f"; {counts['shortened']} lost turns past the length limit" if counts["shortened"] else ""
        parts = [f"{count} {name}" for name, count in counts.items() if count and name not in ("rows", "shortened")]
        return f"{counts['rows']} rows: {', '.join(parts)}{shortened}"

    def problem(self, max_rejected_fraction: float) -> str | None:
        """Why a run should not start on these rows."""
        if too_many := self.ledger.too_many_rejected(max_rejected_fraction):
            return too_many
        if not self.train:
            return f"No row is left to train on, of {self.describe()}."
        if not self.validation:
            return (
                f"No row is left for validation, of {self.describe()}. Rows with the same opening request or group "
                "stay together; add other rows, or set data.validation."
            )
        return None


@contextmanager
def build(inputs: Inputs, fraction: float, packer: Packer) -> Iterator[BuiltData]:
    """`fraction` is held out for validation. The rows wait in a temporary file while the split is chosen."""
    ledger = Ledger()
    spooled: list[Entry] = []

    def usable(files: list[DataFile]) -> list[Entry]:
        start = len(spooled)
        with tqdm(desc="Reading", unit=" rows", delay=2, leave=False) as progress:
            for packed in packer.pack_files(files):
                writer.write_batch(packed.columns)
                spooled.extend(packed.entries)
                ledger.add(packed.ledger)
                progress.update(packed.ledger.rows_read)
        ledger.check_columns(files)
        return split.without_duplicates(spooled[start:], ledger)

    with tempfile.TemporaryFile() as spool:
        with pa.ipc.new_stream(spool, COLUMNS) as writer:
            pool, validation = usable(inputs.train), usable(inputs.validation)
        held_out = split.held_out([entry for entry in pool if entry.file in inputs.unsplit], fraction)
        held_digests = {entry.digest for entry in held_out}
        chosen = set(map(id, split.without_duplicates(validation + held_out, ledger)))
        validation = [entry for entry in spooled if id(entry) in chosen]
        train = split.without_overlap([entry for entry in pool if entry.digest not in held_digests], validation, ledger)
        yield BuiltData(train, validation, ledger, spool, spooled)


def max_length(recipe: Recipe, model: ModelFiles) -> int:
    context = model.config.get("text_config", model.config).get("max_position_embeddings", 2**31)
    if (recipe.training.max_length or 0) > context:
        raise UserError(f"training.max_length is more than the {context} tokens that {model.name} can read.")
    return recipe.training.max_length or context
