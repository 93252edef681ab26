"""Finds a base model's files, in a folder or on the hub, without loading them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tooltune import fingerprint
from tooltune.errors import UserError, first_line

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None  # None for a local folder

    @classmethod
    def locate(cls, name: str, revision: str | None = None) -> ModelFiles:
        """Downloads the small files only."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            files = cls(name, folder, None)
        else:
            folder = download(name, "model", revision, _SMALL_FILES, quietly=True)
            files = cls(name, folder, commit=folder.name)
        for required in ("config.json", "tokenizer.json"):
            if not (folder / required).is_file():
                raise UserError(f"{name} has no {required}, so it is not a model that tooltune can read.")
        return files

    def read_json(self, filename: str) -> dict[str, Any]:
        path = self.folder / filename
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @property
    def stored_dtype(self) -> str | None:
        return self.config.get("dtype") or self.config.get("torch_dtype")

    @cached_property
    def weights(self) -> list[Path]:
        """The safetensors files, downloaded now if need be."""
        if self.commit and not self._weights_at_hand():
            download(self.name, "model", self.commit, _WEIGHT_FILES)
        if not (weights := self._weights_at_hand()):
            raise UserError(f"{self.name} has no complete set of weights in safetensors format.")
        return weights

    def _weights_at_hand(self) -> list[Path]:
        if (self.folder / "model.safetensors").exists():
            return [self.folder / "model.safetensors"]
        names = set(self.read_json("model.safetensors.index.json").get("weight_map", {}).values())
        shards = [self.folder / Path(name).name for name in sorted(names)]
        return shards if all(shard.exists() for shard in shards) else []

    @property
    def small_files(self) -> list[Path]:
        return [self.folder / name for name in _SMALL_FILES if (self.folder / name).exists()]

    @cached_property
    def identity(self) -> str:
        """Changes whenever any of the model's files does."""
        return self.commit or fingerprint.of_files(self.small_files + self.weights)


def download(name: str, kind: str, revision: str | None, patterns: list[str] | None, *, quietly: bool = False) -> Path:
    """The cached snapshot of a hub `model` or `dataset`. The folder is named after its commit."""
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    # Mirrors set this to decades to mean no limit, and httpcore2 2.19 overflows on more than 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    with _hub_errors(name, kind, revision), disable_progress_bars() if quietly else nullcontext():
        return Path(snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=patterns))


@contextmanager
def _hub_errors(name: str, kind: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"The {kind} {name} has no revision {revision}.") from None
    except errors.HFValidationError:
        raise UserError(f"There is no file or folder {name}.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{name} is neither a local path nor a {kind} on the hub. For a private one, run `hf auth login`."
        ) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        cause = first_line(error.__cause__ or error).removesuffix(": None.")
        raise UserError(f"{name} is not a local path, and the hub did not give the {kind}: {cause}") from None
