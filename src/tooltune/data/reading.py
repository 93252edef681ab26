"""From a source's raw rows to checked conversations, with an account of every row that is left out."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import xxhash

from tooltune.chat.conversation import Conversation, JsonObject, Tool
from tooltune.chat.token_rows import TokenRow
from tooltune.config import Source
from tooltune.data import containers
from tooltune.data.checks import checked
from tooltune.data.formats import read_row
from tooltune.data.formats.parts import read_tools
from tooltune.data.json_values import as_list, as_object
from tooltune.data.sources import DataFile
from tooltune.errors import RowError, UserError, suggestion

Outcome = Literal["rejected", "filtered", "duplicate", "overlap", "shortened"]

CHUNK_ROWS = 500


@dataclass(frozen=True)
class Example:
    file: str
    row: int
    conversation: Conversation
    digest: bytes  # equal for duplicates
    group: str | None = None
    token_rows: list[TokenRow] = field(default_factory=list)


@dataclass
class Ledger:
    """What became of the rows that were read and are not used as they stand."""

    rows_read: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    entries: list[JsonObject] = field(default_factory=list)
    columns: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by file

    def add(self, other: Ledger) -> None:
        self.rows_read += other.rows_read
        self.formats += other.formats
        self.entries += other.entries
        for file, columns in other.columns.items():
            self.columns[file] |= columns

    def check_columns(self, files: Iterable[DataFile]) -> None:
        """Once the files are read: that each has the columns which its settings name."""
        for file in files:
            source, seen = file.source, self.columns[file.name]
            for column in sorted({*source.columns.values(), *source.where, *filter(None, [source.group_by])}):
                if seen and _folded(column) not in seen:
                    raise UserError(f"{file.name} has no column {column}.{suggestion(column, seen)}")

    def note(self, file: str, row: int, outcome: Outcome, cause: str, detail: str) -> None:
        self.entries.append({"file": file, "row": row, "outcome": outcome, "cause": cause, "detail": detail})

    def of(self, outcome: Outcome) -> list[JsonObject]:
        return [entry for entry in self.entries if entry["outcome"] == outcome]

    def too_many_rejected(self, max_fraction: float) -> str | None:
        """If so, a line that names the commonest causes."""
        rejected, considered = self.of("rejected"), self.rows_read - len(self.of("filtered"))
        if len(rejected) <= max_fraction * considered:
            return None
        firsts = {entry["cause"]: entry for entry in reversed(rejected)}
        causes = "; ".join(
            "{count} {cause} (first: {file}, row {row}: {detail})".format(count=count, **firsts[cause])
            for cause, count in Counter(entry["cause"] for entry in rejected).most_common(3)
        )
        limit = f", more than data.max_rejected_fraction ({max_fraction:.0%})" if len(rejected) < considered else ""
        return f"{len(rejected)} of {considered} rows were rejected{limit}: {causes}."


class Chunk(NamedTuple):
    file: DataFile
    default_tools: tuple[Tool, ...]
    rows: list[tuple[int, containers.RawRow]]


def read_examples(files: Sequence[DataFile], ledger: Ledger) -> Iterator[Example]:
    for chunk in chunks(files):
        yield from read_chunk(chunk, ledger)
    ledger.check_columns(files)


def chunks(files: Iterable[DataFile]) -> Iterator[Chunk]:
    for file in files:
        default_tools = read_tools_file(file.tools_path) if file.tools_path else ()
        rows, is_empty = file.rows(), True
        while batch := list(islice(rows, CHUNK_ROWS)):
            is_empty = False
            yield Chunk(file, default_tools, batch)
        if is_empty:
            raise UserError(f"{file.name} has no rows.")


def read_chunk(chunk: Chunk, ledger: Ledger) -> Iterator[Example]:
    name, source = chunk.file.name, chunk.file.source
    for number, raw in chunk.rows:
        ledger.rows_read += 1
        try:
            if isinstance(raw, RowError):
                raise raw
            cells = as_object(raw, "the row")
            ledger.columns[name].update(map(_folded, cells))
            row = _with_standard_names(cells, source)
            if mismatch := _first_mismatch(row, source):
                ledger.note(name, number, "filtered", "not kept by data.where", mismatch)
                continue
            format_name, conversation = read_conversation(row, chunk.default_tools)
            group = row.get(_folded(source.group_by)) if source.group_by else None
            group_key = None if group is None else json.dumps(_comparable(group))
            yield Example(name, number, conversation, _digest(conversation), group_key)
            ledger.formats[format_name] += 1
        except RowError as error:
            ledger.note(name, number, "rejected", error.cause, error.detail)


def read_conversation(row: JsonObject, default_tools: tuple[Tool, ...] = ()) -> tuple[str, Conversation]:
    """The name of the row's format, and the row."""
    format_name, draft = read_row(row)
    return format_name, checked(Conversation(tuple(draft.messages), draft.tools or default_tools))


def read_tools_file(path: Path) -> tuple[Tool, ...]:
    if path.suffix.lower() == ".py":
        from tooltune.chat.functions import tools_in_file

        return tuple(Tool(**tool.schema) for tool in tools_in_file(path))
    with containers.open_text(path) as file:
        text = file.read()
    try:
        match as_list(text, "the file"):
            case [{"tools": listing}] | [{"functions": listing}] | listing:
                tools = Conversation((), read_tools(listing)).tools
    except RowError as error:
        raise UserError(f"{path}: {error.detail}.") from None
    if not tools:
        raise UserError(f"{path} lists no tools.")
    return tools


def _folded(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


def _with_standard_names(raw: JsonObject, source: Source) -> JsonObject:
    # pandas writes NaN for an empty cell.
    row = {
        _folded(name): None if isinstance(value, float) and math.isnan(value) else value for name, value in raw.items()
    }
    return row | {standard: row.get(_folded(own)) for standard, own in source.columns.items()}


def _first_mismatch(row: JsonObject, source: Source) -> str | None:
    for column, wanted in source.where.items():
        value = row.get(_folded(column))
        if _comparable(value) not in map(_comparable, wanted if isinstance(wanted, list) else [wanted]):
            return f"{column} is {str(value)[:80]}"
    return None


def _comparable(value: Any) -> Any:
    """A CSV cell or an override is text even where it means a number or a truth value."""
    if isinstance(value, str):
        try:
            parsed = json.loads(value.lower())
        except ValueError, RecursionError:
            return value.strip()
        value = parsed if isinstance(parsed, int | float | None) and parsed == parsed else value.strip()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _digest(conversation: Conversation) -> bytes:
    try:
        chat = conversation.to_openai()
        encoded = msgspec.json.encode(chat, order="sorted")
        if b"null" in encoded:  # which is what msgspec makes of NaN
            json.dumps(chat, allow_nan=False)
        return xxhash.xxh3_128_digest(encoded)
    except UnicodeEncodeError:
        raise RowError("broken text", "it is not valid Unicode; save the file as UTF-8") from None
    except ValueError:
        raise RowError("broken JSON", "it holds NaN or an infinite number") from None
