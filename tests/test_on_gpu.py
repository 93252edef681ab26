"""Whole commands on a real GPU, against the same run on the CPU. Nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.helpers import WEATHER, tooltune, weather_row, write_jsonl
from tests.launching import assert_same_training, two_ranks
from tooltune import Client
from tooltune.errors import CutOff

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny_gemma):
    folder = tmp_path_factory.mktemp("rows")
    # Long enough for several of FlexAttention's blocks.
    write_jsonl(folder / "train.jsonl", [weather_row("Town " * 9 * number) for number in range(1, 10)])
    write_jsonl(folder / "held.jsonl", [weather_row("Oslo"), weather_row("Town " * 30)])
    data = [
        f"model.name={tiny_gemma}",
        f"data.train={folder / 'train.jsonl'}",
        f"data.validation={folder / 'held.jsonl'}",
    ]
    training = ["per_device_train_batch_size=4", "optim=sgd", "max_grad_norm=0", "learning_rate=0.05", "save_steps=2"]
    return ["quickstart", *data, *(f"training.{key}" for key in training), "eval.max_new_tokens=8", "export.gguf=[]"]


@pytest.fixture(scope="module")
def on_cpu(recipe, tmp_path_factory):
    run = tmp_path_factory.mktemp("cpu")
    launch(["tooltune", "train"], *recipe, "training.bf16=false", "training.use_cpu=true", f"output_dir={run}")
    return run


def launch(module, *arguments, **variables):
    """In a process of its own, as accelerate keeps the first device that it is given."""
    command = [sys.executable, "-m", *module, *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "slower" not in done.stderr, done.stderr
    return done


def test_training_and_resuming_give_the_weights_of_the_cpu(recipe, on_cpu, tmp_path):
    arguments = [*recipe, "training.bf16=false", f"output_dir={tmp_path}"]
    launch(["tooltune", "train"], *arguments)
    assert_same_training(tmp_path, on_cpu, 1e-3)
    shutil.rmtree(tmp_path / "adapter")
    assert "continuing from step" in launch(["tooltune", "train"], *arguments).stderr
    assert_same_training(tmp_path, on_cpu, 1e-3)


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_two_ranks_give_the_weights_of_the_cpu(recipe, on_cpu, tmp_path, sharded):
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"  # NCCL refuses two ranks on one card
    training = ["bf16=false", "per_device_train_batch_size=2", "max_tokens_per_pass=200", f"ddp_backend={backend}"]
    arguments = [*recipe, *(f"training.{key}" for key in training), f"output_dir={tmp_path}"]
    launch([*two_ranks(), "-m", "tooltune.training"], *arguments, ACCELERATE_USE_FSDP=str(sharded))
    assert_same_training(tmp_path, on_cpu, 1e-3)


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_a_run_in_the_default_precision_ends_in_a_verified_release(recipe, tmp_path, quantization):
    own = [f"model.quantization={quantization}", f"output_dir={tmp_path}", "--json"]
    metrics = json.loads(launch(["tooltune", "run"], *recipe, *own).stdout)
    assert metrics["tuned"]["loss"] < metrics["base"]["loss"]
    assert metrics["verified"]


def test_scoring_agrees_with_the_cpu_and_the_client_decodes(recipe, on_cpu, tmp_path):
    held = recipe[3].partition("=")[2]
    arguments = ["eval", str(on_cpu), "--data", held, "eval.max_new_tokens=8", "--json"]
    expected = json.loads(launch(["tooltune"], *arguments, "-o", str(tmp_path / "cpu"), CUDA_VISIBLE_DEVICES="").stdout)
    actual = json.loads(tooltune(*arguments, "-o", tmp_path / "gpu").stdout)
    assert actual["loss"] == pytest.approx(expected["loss"], rel=0.01)
    with pytest.raises(CutOff, match=r"max_tokens \(8\)"):  # a random model never ends its turn
        Client(str(on_cpu)).chat("Weather in Oslo?", tools=[WEATHER], max_tokens=8)
