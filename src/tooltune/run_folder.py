"""Where a run keeps what, and which of its stages are current."""

import ctypes
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from tooltune import fingerprint
from tooltune.config import VERSIONS_KEY, AugmentSettings, Recipe, Section
from tooltune.console import log
from tooltune.errors import UserError
from tooltune.model_files import ModelFiles

FORMAT_VERSION = 1
# The keys of `augment` whose default a run keeps, with what a record or a stamp means if it does not name them.
UNRECORDED_SHARES = {"refusals": 1.0, "repeats": 0.0}
STAMP = ".stage.json"
_LIBRARIES = ("tooltune", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers", "gguf")


@dataclass(frozen=True)
class Stage:
    """A folder of results. It is current while the stamp inside it names these `inputs` and its files are there."""

    folder: Path
    inputs: dict[str, Any]

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self._stamp().get("files", [])]

    @property
    def partial(self) -> Path:
        return self.folder.with_name(f".{self.folder.name}.partial")

    @property
    def is_complete(self) -> bool:
        return bool(self.files) and all(path.exists() for path in self.files)

    @property
    def is_current(self) -> bool:
        return self.is_complete and not self.changed_inputs()

    def changed_inputs(self) -> list[str]:
        before = self._stamp().get("inputs", {})
        return sorted(key for key in {*before, *self.inputs} if before.get(key) != self.inputs.get(key))

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """An empty folder that takes the place of the old one, stamp and all, only once it is complete."""
        partial = self.partial
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield partial
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        self.replace_with(partial)

    def replace_with(self, new: Path) -> None:
        """Files that the user added to the old folder are kept beside it."""
        write_json(new / STAMP, {"inputs": self.inputs, "files": sorted(path.name for path in new.iterdir())})
        for path in filter(Path.is_file, new.iterdir()):  # or a power cut could leave the name without the data
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if not self.folder.exists():
            new.rename(self.folder)
            return
        old = Path(tempfile.mkdtemp(prefix=f"{self.folder.name}.old-", dir=self.folder.parent))
        new.replace(old)
        _exchange(self.folder, old)
        if not Stage(old, {}).discard():
            log.warning("The files that you added to %s are now in %s.", self.folder, old)

    def discard(self) -> bool:
        """Removes the stage's own files. False if others are left."""
        for path in [*self.files, self.folder / STAMP]:
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()
        return not self.folder.exists()

    def _stamp(self) -> dict[str, Any]:
        path = self.folder / STAMP
        return json.loads(path.read_bytes()) if path.exists() else {}


def _exchange(first: Path, second: Path) -> None:
    """In one step on Linux's local file systems. Elsewhere `first` is absent for a moment, and both stay whole."""
    from_here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if not rename or rename(from_here, bytes(first), from_here, bytes(second), exchange):
        aside = first.rename(second.with_name(f"{second.name}-aside"))
        second.rename(first)
        aside.rename(second)


class FolderLock:
    """Keeps other commands out of a folder. The system frees it if this process is killed."""

    def __init__(self, folder: Path, name: str = ".lock") -> None:
        self._folder, self._lock = folder, FileLock(folder / name, timeout=0, thread_local=False)

    def __enter__(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self._folder}. Wait for it, or choose another folder.") from None

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._lock.release()
        yield
        self.__enter__()


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.yaml"
        self.data = root / "data"
        self.rejected = root / "rejected.jsonl"
        self.checkpoints = root / "checkpoints"
        self.log = root / "log.jsonl"
        self.adapter = root / "adapter"
        self.evaluations = root / "eval"
        self.metrics = root / "metrics.json"
        self.release = root / "release"
        self.example_request = root / "example_request.json"
        self._record_path = root / "run.json"
        self.report = root / "report.html"
        self.lock = FolderLock(root)

    @property
    def exists(self) -> bool:
        return self._record_path.exists() and self.config.exists()

    def base_model(self, recipe: Recipe) -> ModelFiles:
        """The recipe's model, at the commit that this run started with even if the hub's branch has moved."""
        pinned = self._record().get("model", {})
        is_same = (pinned.get("name"), pinned.get("revision")) == (recipe.model.name, recipe.model.revision)
        return ModelFiles.locate(recipe.model.name, pinned["commit"] if is_same else recipe.model.revision)

    def with_own_defaults(self, recipe: Recipe) -> Recipe:
        """A run keeps the default shares that it started with, or an upgrade would outdate its adapter."""
        kept = {
            name: share
            for name, share in self._default_shares().items()
            if name not in recipe.augment.model_fields_set and share != getattr(recipe.augment, name)
        }
        return recipe.model_copy(update={"augment": recipe.augment.model_copy(update=kept)})

    def claim(self, recipe: Recipe, model: ModelFiles) -> None:
        """Makes the folder a run of `recipe`."""
        self.root.mkdir(parents=True, exist_ok=True)
        pin = {"name": recipe.model.name, "revision": recipe.model.revision, "commit": model.commit}
        defaults = {f"default_{name}": share for name, share in self._default_shares().items()}
        write_json(self._record_path, {"format_version": FORMAT_VERSION, "model": pin} | defaults)
        resolved = recipe.model_dump(mode="json") | {VERSIONS_KEY: library_versions()}
        write_text(self.config, yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True))

    def adapter_identity(self) -> str:
        return fingerprint.of_files([self.adapter / "adapter_model.safetensors", self.adapter / "adapter_config.json"])

    def _default_shares(self) -> dict[str, float]:
        if self._record_path.exists():
            record = self._record()
            return {name: record.get(f"default_{name}", share) for name, share in UNRECORDED_SHARES.items()}
        return AugmentSettings().model_dump(include=set(UNRECORDED_SHARES))

    def _record(self) -> dict[str, Any]:
        if not self._record_path.exists():
            if self.root.exists() and {path.name for path in self.root.iterdir()} - {".lock", ".run.json.partial"}:
                raise UserError(f"{self.root} holds files and is not a run folder. Set output_dir to a new folder.")
            return {}
        record = json.loads(self._record_path.read_bytes())
        if record.get("format_version") != FORMAT_VERSION:
            raise UserError(f"{self.root} was not written by this version of tooltune. Upgrade, or set output_dir.")
        return record


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def settings(name: str, section: Section, without: set[str] | None = None) -> dict[str, Any]:
    """A section as stage inputs. Defaults are left out, so that a key added later outdates no run."""
    values = section.model_dump(mode="json", exclude_defaults=True, exclude=without)
    return {f"{name}.{key}": value for key, value in values.items()}


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    # A rejected row's detail may quote bytes that are not UTF-8.
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines([text] if isinstance(text, str) else text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    write_text(path, (json.dumps(value, ensure_ascii=False) + "\n" for value in values))
