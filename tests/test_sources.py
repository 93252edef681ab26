"""Files as people save them, folders, and hub datasets."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.helpers import (
    SMOLLM,
    call_turn,
    read_source,
    tooltune,
    weather_row,
    weather_rows,
    write_dity_copy,
    write_jsonl,
)
from tooltune.config import DataSettings
from tooltune.data.build import Inputs
from tooltune.model_files import download

ROWS = [weather_row("Томск"), weather_row('Oslo; "north",\u2028\nNorway'), weather_row("Rome")]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/train*}, {split: valid, path: en/valid*}]
- config_name: ru
  data_files: [{split: train, path: ru/train*}, {split: valid, path: ru/valid*}]
---
"""


def as_csv(delimiter, header=("messages", "tools")):
    text = io.StringIO()
    cells = [[json.dumps(row[name], ensure_ascii=False) for name in ("messages", "tools")] for row in ROWS]
    csv.writer(text, delimiter=delimiter).writerows([header, *cells, ["", ""]])
    return text.getvalue()


SAVED = {
    "bom.jsonl": "\n".join(LINES).encode("utf-8-sig"),
    "crlf.JSONL": ("\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n").encode(),
    "utf16.jsonl": "\n".join(LINES).encode("utf-16"),
    "lines.json": "\n".join(LINES).encode(),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "packed.jsonl.gz": gzip.compress("\n".join(LINES).encode()),
    "comma.csv": as_csv(",").encode(),
    "excel.csv": ("\r\n" + as_csv(";", ("Messages ", "TOOLS"))).encode("utf-8-sig"),
    "hint.csv": ("sep=;\r\n" + as_csv(";")).encode(),
    "tabs.tsv": as_csv("\t").encode("utf-16"),
}


@pytest.fixture
def clean(tmp_path):
    conversations, _ = read_source(write_jsonl(tmp_path / "clean.jsonl", ROWS))
    assert len(conversations) == 3
    return conversations


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(name, clean, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    conversations, ledger = read_source(tmp_path / name)
    assert (conversations, ledger.entries) == (clean, [])


def test_parquet_rows_gain_no_keys_of_other_rows(tmp_path):
    pay = {
        "name": "pay",
        "description": "Pay.",
        "parameters": {"type": "object", "properties": {"sum": {"type": "number"}}},
    }
    messages = [{"role": "user", "content": "Pay."}, call_turn("pay", {"sum": 0.3})]
    rows = [weather_row("Oslo"), {"messages": messages, "tools": [{"type": "function", "function": pay}]}]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert read_source(tmp_path / "rows.parquet")[0] == read_source(write_jsonl(tmp_path / "rows.jsonl", rows))[0]


@pytest.mark.parametrize(
    ("line", "cause", "detail"),
    [
        (LINES[0][:90].encode(), "broken JSON", "cut off"),
        (LINES[0].encode("cp1251"), "broken text", "UTF-8"),
        (b'{"messages": ' + b"[" * 70 + b"]" * 70 + b"}", "row too deep", "64 levels"),
        (b'{"messages": ' + b"[" * 500_000, "row too deep", "64 levels"),
        (b'{"messages": "' + b"x" * 2**24 + b'"}', "row too large", "16 MiB"),
        (b'{"traj": [1]}', "unknown format", "data.columns"),
        (b"7", "wrong shape", "not a JSON object"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_rejected_with_its_number_and_costs_no_other(tmp_path, line, cause, detail):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(LINES[2].encode() + b"\n\n" + line)
    conversations, ledger = read_source(path)
    (entry,) = ledger.entries
    assert (len(conversations), entry["file"], entry["row"], entry["cause"]) == (1, str(path), 3, cause)
    assert detail in entry["detail"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "is empty"),
        ("a.json", b"[]", "has no rows"),
        ("a.json", json.dumps(ROWS).encode()[:-40], "row 3"),
        ("a.json", json.dumps(ROWS).encode()[:-1], "cut off after row 3"),
        ("a.csv", as_csv(",").encode()[:-40], "row 4"),
        ("a.parquet", b"PAR1", "cut off or damaged"),
        ("a.jsonl.gz", SAVED["packed.jsonl.gz"][:-20], "cut off or damaged"),
        ("a.xlsx", b"PK", "not a kind of file"),
        ("a.jsonl", None, "There is no file"),
    ],
    ids=range(9),
)
def test_an_unreadable_file_gets_a_one_line_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    (line,) = tooltune("data", "check", tmp_path / name, status=1).stderr.splitlines()
    assert name in line
    assert message in line


@pytest.mark.parametrize(
    ("error", "arguments", "message"),
    [
        ("GatedRepoError", ["quickstart"], "is gated"),
        ("RepositoryNotFoundError", ["someone/rows"], "someone/rows is neither a local path nor a dataset on the hub"),
        ("RevisionNotFoundError", ["someone/rows", "data.revision=v9"], "has no revision v9"),
    ],
)
def test_a_refusal_by_the_hub_gets_a_one_line_cause(monkeypatch, error, arguments, message):
    import httpx2
    import huggingface_hub

    def refuse(*_, **__):
        response = httpx2.Response(403, request=httpx2.Request("GET", "http://127.0.0.1"))
        raise getattr(huggingface_hub.errors, error)("many\nlines", response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    (line,) = tooltune("data", "check", *arguments, status=1).stderr.splitlines()
    assert message in line


def counts(*arguments):
    found = json.loads(tooltune("data", "check", "--json", *arguments).stdout)["counts"]
    return found["train"], found["validation"]


@pytest.mark.parametrize("has_card", [True, False])
def test_a_local_copy_gives_its_configurations_and_its_own_validation_split(tmp_path, has_card):
    write_dity_copy(tmp_path)
    if has_card:
        (tmp_path / "README.md").write_text(CARD)
        assert "en, ru" in tooltune("data", "check", tmp_path, status=1).stderr
    assert counts(tmp_path, "data.config=ru") == (3, 1)
    assert counts(tmp_path, "data.config=en") == (6, 2)
    assert len(read_source(tmp_path, config="en", split="validation" if not has_card else "valid")[0]) == 2


def test_a_download_under_a_timeout_of_decades(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert (download(SMOLLM, "model", None, ["config.json"]) / "config.json").is_relative_to(tmp_path)


def test_a_hub_dataset_is_read_at_its_revision(tmp_path):
    """The hub's own client, offline, on a cache that holds the dataset."""
    repository = tmp_path / "hub" / "datasets--DiTy--function-calling"
    (write_dity_copy(repository / "snapshots" / ("a" * 40)) / "README.md").write_text(CARD)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text("a" * 40)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "tooltune",
            "data",
            "check",
            "DiTy/function-calling",
            "data.config=ru",
            "data.revision=v1",
        ],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")},
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("4 rows: 3 train, 1 validation\nFormat: DiTy"), done.stderr


def test_a_folder_from_save_to_disk(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {"train": weather_rows(5), "validation": weather_rows(2, start=5)}
    DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(tmp_path)
    assert counts(tmp_path) == (5, 2)


def test_a_plain_folder_gives_all_of_its_data_files(tmp_path):
    write_jsonl(tmp_path / "monday.jsonl", weather_rows(4))
    write_jsonl(tmp_path / "more" / "tuesday.json", weather_rows(6, start=4))
    (tmp_path / "notes.txt").write_text("Not data.")
    assert counts(tmp_path) == (9, 1)


def test_a_given_validation_source_replaces_the_sources_own(tmp_path):
    given = write_jsonl(tmp_path / "held.jsonl", weather_rows(1))
    inputs = Inputs.locate(DataSettings(train="bundled:quickstart", validation=str(given)))
    assert ([file.path for file in inputs.validation], inputs.unsplit) == ([given], set())
