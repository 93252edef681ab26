"""What is to be released: a base model and an adapter, with the rows and results that it is checked against."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tooltune.chat.conversation import JsonObject
from tooltune.chat.tokenizer import ChatTokenizer
from tooltune.config import Recipe
from tooltune.data.build import max_length
from tooltune.data.job import Job
from tooltune.errors import UserError
from tooltune.eval.cases import digest, read_cases, tokenize_cases
from tooltune.eval.predictions import Tokenized
from tooltune.eval.stage import validation_rows
from tooltune.inference.local_model import LocalModel
from tooltune.lora_kinds import ONLY_PLAIN, other_kind
from tooltune.model_files import ModelFiles
from tooltune.run_folder import RunFolder


@dataclass(frozen=True)
class Candidate:
    name: str
    base: ModelFiles
    adapter: Path
    tokenizer: ChatTokenizer
    recipe: Recipe
    rows: Callable[[], list[Tokenized]]
    inputs: JsonObject  # what decides the release, beside the settings of the export
    run: RunFolder | None = None  # an evaluated one

    @classmethod
    def of_run(cls, job: Job) -> Candidate:
        inputs = {
            "model": job.model.identity,
            "adapter": job.run.adapter_identity(),
            "validation rows": job.data.summary["digests"]["validation"],
        }
        name = _file_name(job.run.root)
        return cls(
            name, job.model, job.run.adapter, job.tokenizer, job.recipe, lambda: validation_rows(job), inputs, job.run
        )

    @classmethod
    def of_adapter(cls, name: str, model: LocalModel, recipe: Recipe) -> Candidate:
        """`recipe` gives the rows as `data.train`."""
        if not model.adapter:
            raise UserError(f"{name} is a whole model. Name a run or a LoRA adapter.")
        for key, value in adapter_config(model.adapter).items():
            if kind := other_kind(key, value):
                raise UserError(f"{name} is an adapter of the kind {kind}; {ONLY_PLAIN}.")
        tokenizer = model.tokenizer(recipe.format)
        rows = tokenize_cases(read_cases(recipe.data), tokenizer, max_length(recipe, model.files), recipe.data)
        inputs = {"model": model.identity, "rows": digest(case for case, _ in rows)}
        return cls(_file_name(Path(name)), model.files, model.adapter, tokenizer, recipe, lambda: rows, inputs)

    def gguf_paths(self, folder: Path) -> dict[str, Path]:
        return {kind: folder / f"{self.name}-{kind}.gguf" for kind in self.recipe.export.gguf}


def adapter_config(adapter: Path) -> JsonObject:
    return ModelFiles(str(adapter), adapter, None).read_json("adapter_config.json")


def _file_name(path: Path) -> str:
    """Safe in a Modelfile, a shell and Markdown."""
    return "-".join(re.findall(r"\w+(?:\.\w+)*", path.expanduser().resolve().name)) or "model"
