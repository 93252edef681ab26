"""The data stage: a run's `data/` folder, built when the recipe or a source has changed."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import xxhash

from tooltune import fingerprint
from tooltune.chat.conversation import Conversation
from tooltune.config import Recipe
from tooltune.data.build import BuiltData, Inputs
from tooltune.data.packing import TOKENS
from tooltune.data.reading import read_conversation, read_tools_file
from tooltune.data.split import Entry
from tooltune.errors import UserError
from tooltune.model_files import ModelFiles
from tooltune.run_folder import UNRECORDED_SHARES, RunFolder, Stage, settings, write_json

Split = Literal["train", "validation"]


def data_stage(recipe: Recipe, run: RunFolder, model: ModelFiles, inputs: Inputs) -> Stage:
    for path in inputs.paths:
        if path.resolve().parent == run.data.resolve():
            raise UserError(f"{path} is one of the files that this run rewrites. Copy it elsewhere first.")
    # A schema may change with a module that the file imports.
    programs = [path for path in inputs.paths if path.suffix.lower() == ".py"]
    schemas = [tool.schema for path in programs for tool in read_tools_file(path)]
    shares = recipe.augment.model_dump(include=set(UNRECORDED_SHARES))
    return Stage(
        run.data,
        settings("data", recipe.data)
        | ({"tool schemas": fingerprint.of_values(schemas)} if schemas else {})
        | settings("augment", recipe.augment)
        | settings("format", recipe.format)
        | {f"augment.{name}": None if share == UNRECORDED_SHARES[name] else share for name, share in shares.items()}
        | {
            "training.max_length": recipe.training.max_length,
            "source files": fingerprint.of_files(inputs.paths),
            "tokenizer": fingerprint.of_files(model.small_files),
            "tooltune": version("tooltune"),
        },
    )


def digests(built: BuiltData) -> dict[str, str]:
    """Of what later stages read, so that an edit which changes none of it reruns none of them."""
    return {"train": _digest(built.train), "validation": _digest(built.validation)}


def _digest(entries: Iterable[Entry]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(entry.token_digest for entry in entries))


def save(built: BuiltData, folder: Path) -> None:
    for split, entries in (("train", built.train), ("validation", built.validation)):
        with (
            (folder / f"{split}.jsonl").open("wb") as lines,
            pa.ipc.new_stream(folder / f"{split}.arrow", TOKENS) as tokens,
        ):
            for batch in built.columns(entries):
                lines.writelines(batch["line"].to_pylist())
                tokens.write_batch(batch.select(TOKENS.names))
    summary = {"counts": built.counts(), "augmentation": built.augmentation, "digests": digests(built)}
    write_json(folder / "summary.json", summary)


@dataclass(frozen=True)
class StoredData:
    folder: Path

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_bytes())

    def tokens(self, split: Split) -> pa.Table:
        """Mapped, not read, so that ranks share one copy."""
        return pa.ipc.open_stream(pa.memory_map(str(self.folder / f"{split}.arrow"))).read_all()

    def conversations(self, split: Split) -> list[Conversation]:
        with (self.folder / f"{split}.jsonl").open("rb") as lines:
            return [read_conversation(json.loads(line))[1] for line in lines]
