"""What a user's MODEL stands for when it is a hub id, a model folder, an adapter, a checkpoint or a run."""

from dataclasses import dataclass
from pathlib import Path

from tooltune import fingerprint
from tooltune.chat.template import stored_format
from tooltune.chat.tokenizer import ChatTokenizer, own_template_source
from tooltune.config import FormatSettings
from tooltune.errors import UserError
from tooltune.model_files import ModelFiles, download
from tooltune.recipe_file import load_recipe
from tooltune.run_folder import RunFolder

_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_FIRST_FILES = [*_ADAPTER_FILES, "config.json", "tokenizer_config.json", "chat_template.jinja"]


@dataclass(frozen=True)
class LocalModel:
    files: ModelFiles  # of the base, where there is an adapter
    adapter: Path | None
    format: FormatSettings  # as it was trained, where that is known
    template: str | None = None  # one that was saved with the adapter

    @classmethod
    def locate(cls, name: str, revision: str | None = None, base: str | None = None) -> LocalModel:
        """`base` takes the place of the base model that an adapter names."""
        path = Path(name).expanduser()
        if RunFolder(path).exists:
            path = RunFolder(path).adapter
            if not path.is_dir():
                raise UserError(f"{name} has no trained adapter yet. Name one of its checkpoints, or finish training.")
        folder = path if path.is_dir() else download(name, "model", revision, _FIRST_FILES, quietly=True)
        if not (folder / _ADAPTER_FILES[0]).exists():
            files = ModelFiles.locate(name, revision)
            return cls(files, None, _format_of(files))
        if not (folder / _ADAPTER_FILES[1]).exists():
            raise UserError(f"{name} has no {_ADAPTER_FILES[1]}.")
        if run := run_around(folder):
            recipe = load_recipe(str(run.config))
            return cls(run.base_model(recipe), folder, recipe.format)
        own = ModelFiles(name, folder, None)
        config = own.read_json(_ADAPTER_FILES[0])
        if not (base or config.get("base_model_name_or_path")):
            raise UserError(f"The adapter {name} does not name its base model.")
        files = ModelFiles.locate(base or config["base_model_name_or_path"], None if base else config.get("revision"))
        return cls(files, folder, _format_of(own, files), own_template_source(own))

    def tokenizer(self, given: FormatSettings) -> ChatTokenizer:
        return ChatTokenizer(self.files, self.format_with(given), self.template)

    def format_with(self, given: FormatSettings) -> FormatSettings:
        """The keys that the user has set replace the trained ones."""
        return FormatSettings(**self.format.model_dump() | given.model_dump(exclude_unset=True))

    @property
    def identity(self) -> str:
        adapter = fingerprint.of_files(self.adapter / name for name in _ADAPTER_FILES) if self.adapter else None
        return fingerprint.of_values(self.files.identity, adapter, self.template)


def run_around(path: Path) -> RunFolder | None:
    """The run that `path` is, or that holds it as its adapter, release or checkpoint."""
    path = path.expanduser().resolve()
    return (
        next((run for run in map(RunFolder, [path, *path.parents[:2]]) if run.exists), None) if path.exists() else None
    )


def _format_of(*folders: ModelFiles) -> FormatSettings:
    found = (stored_format(own_template_source(files) or "") for files in folders)
    return next(filter(None, found), FormatSettings())
