"""Ways of running the same steps give the same weights."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import TrainerCallback
from transformers.integrations import integration_utils

from tests.helpers import read_jsonl, save_tiny_model, tooltune, write_jsonl
from tests.launching import assert_same_training, environment, two_ranks
from tooltune.data.stage import StoredData
from tooltune.model import attention
from tooltune.training.lanes import Lanes

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "overrides",
    [
        ["training.prefix_tree=false"],
        ["training.max_tokens_per_pass=1", "training.activation_checkpointing=true"],
        ["training.per_device_train_batch_size=2", "training.gradient_accumulation_steps=2"],
    ],
    ids=["TRL's own step", "one row a pass", "accumulation"],
)
def test_one_process(arguments, reference, overrides, tmp_path):
    tooltune("train", *arguments, *overrides, f"output_dir={tmp_path}")
    assert_same_training(tmp_path, reference)


@pytest.mark.parametrize("listing", ["", "z " * 150], ids=["that share little", "with a trunk"])
def test_two_lanes_on_rows(arguments, listing, tmp_path, monkeypatch):
    chats = [[{"role": role, "content": f"{word} " * 30} for role in ("user", "assistant")] for word in "abcdefgh"]
    system = [{"role": "system", "content": listing}] if listing else []
    rows = write_jsonl(tmp_path / "chats.jsonl", [{"messages": system + chat} for chat in chats])
    own = [f"data.train={rows}", "training.gradient_accumulation_steps=2", "training.max_tokens_per_pass=200"]
    own += ["training.num_train_epochs=3", "training.activation_checkpointing=true"]
    backward, uses = Lanes.backward, []
    monkeypatch.setattr(Lanes, "backward", lambda *given: uses.append(given[1]) or backward(*given))
    monkeypatch.setattr("tooltune.training.lanes.MIN_TRUNK", 100)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    tooltune("train", *arguments, *own, f"output_dir={tmp_path / 'lanes'}")
    tooltune("train", *arguments, *own, "training.prefix_tree=false", f"output_dir={tmp_path / 'plain'}")
    assert [bool(plan.trunk) for plan in uses] == [bool(listing)] * 6
    assert_same_training(tmp_path / "lanes", tmp_path / "plain")
    foreseen = json.loads(tooltune("train", *arguments, *own, "--dry-run", "--json").stdout)["distinct_tokens"]
    log = read_jsonl(tmp_path / "lanes/log.jsonl")
    assert foreseen == pytest.approx(sum(entry.get("distinct_tokens", 0) for entry in log), rel=0.05)


def test_accelerate_launch(arguments, reference, tmp_path):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    subprocess.run(
        [*launcher, "-m", "tooltune.training", *arguments, f"output_dir={tmp_path}"], check=True, timeout=300
    )
    assert_same_training(tmp_path, reference)


@pytest.mark.parametrize(("sharded", "on_tree"), [(False, True), (True, True), (True, False)])
def test_two_gloo_ranks_that_need_different_numbers_of_passes(arguments, reference, tmp_path, sharded, on_tree):
    # At this budget a rank with short rows makes one pass while the other makes two.
    lengths = sorted(len(row[0]) for row in StoredData(reference / "data").tokens("train")["tokens"].to_pylist())
    budget = 70 if on_tree else 2 * lengths[-3]
    overrides = ["training.per_device_train_batch_size=2", f"training.max_tokens_per_pass={budget}"]
    overrides += [f"training.prefix_tree={on_tree}", f"output_dir={tmp_path / 'run'}"]
    command = [sys.executable, "-m", *two_ranks(), "-m", "tests.watched_rank", *arguments, *overrides]
    variables = environment(NOTES=str(tmp_path), ACCELERATE_USE_FSDP=str(sharded))
    subprocess.run(command, env=variables, check=True, timeout=300, cwd=ROOT)

    first, second = (json.loads(path.read_bytes()) for path in sorted(tmp_path.glob("rank*.json")))
    assert first["passes"] != second["passes"]
    assert (first["world"], first["rows"], second["rows"]) == ((2, 48, 48) if sharded else (2, 96, 96))
    assert (first["wrapper"] == "DistributedDataParallel") != sharded
    assert_same_training(tmp_path / "run", reference)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/accelerate/*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_shipped_file(path):
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    given = [
        "--config_file",
        str(path),
        "--main_process_ip=127.0.0.1",
        "--machine_rank=1" if "nodes" in path.stem else "--quiet",
    ]
    args = _validate_launch_command(launch_command_parser().parse_args([*given, "-m", "tooltune.training"]))[0]
    variables = prepare_multi_gpu_env(args)
    assert (int(args.nproc_per_node), int(args.num_machines)) == (8, 2 if "nodes" in path.stem else 1)
    assert (variables.get("ACCELERATE_USE_FSDP") == "true") == ("fsdp" in path.stem)


def test_a_machine_without_a_compiler_trains_uncompiled_and_says_so_once(arguments, reference, tmp_path):
    command = [sys.executable, "-m", "tooltune", "train", *arguments, "training.torch_compile=true"]
    variables = environment(CXX="/no/compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    done = subprocess.run([*command, f"output_dir={tmp_path / 'run'}"], env=variables, capture_output=True, text=True)
    assert done.stderr.count("Running without compiled") == 1, done.stderr
    assert done.stderr.rstrip().endswith("scores and releases it."), done.stderr  # no library complains at exit
    assert_same_training(tmp_path / "run", reference)


def test_a_tree_that_fails_the_self_check_gives_way_to_the_plain_path(arguments, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "visible", lambda tree, queries, keys: keys <= queries[:, None])
    printed = tooltune("train", *arguments, f"output_dir={tmp_path}").stderr
    assert printed.count("Using plain transformers") == 1
    assert_same_training(tmp_path, reference)


def test_a_model_that_the_tree_does_not_serve_runs_to_a_release(arguments, smollm_files, tmp_path):
    model = save_tiny_model("phi3", smollm_files.folder, tmp_path / "phi", vocab_size=49152, pad_token_id=0)
    overrides = [f"model.name={model}", f"output_dir={tmp_path / 'run'}", "export.gguf=[]", "eval.max_new_tokens=4"]
    result = tooltune("run", *arguments, *overrides, "--json")
    metrics = json.loads(result.stdout)
    assert result.stderr.count("does not serve phi3") == 1
    assert metrics["tuned"]["loss"] < metrics["base"]["loss"]
    assert metrics["tuned"]["loss"] == pytest.approx(read_jsonl(tmp_path / "run/log.jsonl")[-1]["eval_loss"], rel=1e-4)
    assert any("qkv_proj" in name for name in load_file(tmp_path / "run/adapter/adapter_model.safetensors"))


def test_a_dry_run_counts_what_training_then_does_and_reads_no_weights(arguments, reference, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    given = ["train", *arguments, f"model.name={model}", f"output_dir={tmp_path / 'run'}", "--dry-run"]
    found = json.loads(tooltune(*given, "--json").stdout)
    log = [entry for entry in read_jsonl(reference / "log.jsonl") if "loss" in entry]
    assert (found["steps"], found["tokens"]) == (len(log), sum(entry["tokens"] for entry in log))
    assert found["distinct_tokens"] == pytest.approx(sum(entry["distinct_tokens"] for entry in log), rel=0.05)
    assert "6 steps of 4 rows" in tooltune(*given).stdout
    assert "does not fit" in tooltune(*given, "training.max_memory_gb=0.001").stdout
    assert not (tmp_path / "run").exists()


def test_a_tracker_gets_the_log_only_when_named(arguments, tmp_path, monkeypatch):
    seen = []

    class Tracker(TrainerCallback):
        def on_log(self, *_, logs, **__):
            seen.extend(logs)

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tensorboard", Tracker)
    tooltune("train", *arguments, f"output_dir={tmp_path / 'quiet'}")
    assert not seen
    tooltune("train", *arguments, "training.report_to=tensorboard", f"output_dir={tmp_path / 'tracked'}")
    assert {"loss", "eval_loss", "distinct_tokens"} <= set(seen)
