"""The trainers that are timed: tooltune's, and stock TRL with its defaults and at its fastest."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

from benchmarks.floor import FrozenProducts
from benchmarks.models import Pretrained, RandomGemma
from tooltune.chat.token_rows import TokenRow
from tooltune.config import LoraSettings, TrainingSettings
from tooltune.data.packing import token_table
from tooltune.model import loading, plain
from tooltune.training import batching, trainee
from tooltune.training.arguments import sft_config
from tooltune.training.trainer import TreeTrainer

DEVICE = loading.choose_device(TrainingSettings())


@dataclass(frozen=True)
class Task:
    """What all contenders have in common. One seed gives them the same rows in each step."""

    model: Pretrained | RandomGemma
    rows: list[TokenRow]
    rows_per_step: int
    steps: int
    folder: Path
    dtype: torch.dtype
    nf4: bool = False
    our_settings: dict[str, Any] = field(default_factory=dict)
    everyones_settings: dict[str, Any] = field(default_factory=dict)
    lora: LoraSettings = field(default_factory=LoraSettings)
    records: list[list[TokenRow]] | None = None  # for tooltune in place of `rows`, where some go into a step together

    @property
    def shared_settings(self) -> dict[str, Any]:
        return {
            "max_steps": self.steps,
            "learning_rate": 2e-4,
            "lr_scheduler_type": "constant",
            "warmup_steps": 0,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "seed": 42,
            "use_cpu": DEVICE.type == "cpu",
        } | self.everyones_settings

    def load(self) -> Any:
        return self.model.load(self.dtype, DEVICE, self.nf4)


def _tokenizer() -> PreTrainedTokenizerFast:
    """The rows are tokens already; TRL needs only an id to pad with."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>")), pad_token="<pad>", eos_token="<eos>"
    )


def tooltune(task: Task, trainer: type[TreeTrainer] = TreeTrainer) -> SFTTrainer:
    own = {"per_device_train_batch_size": task.rows_per_step, "bf16": task.dtype == torch.bfloat16}
    settings = TrainingSettings(**task.shared_settings, **own, **task.our_settings)
    args = sft_config(settings, task.folder)
    ready = trainee.prepare(task.load(), task.lora, settings, args)
    records = task.records or [[row] for row in task.rows]
    return trainer(ready, args, _tokenizer(), settings, Dataset(token_table(records)))


def trl_defaults(task: Task) -> SFTTrainer:
    """Padded batches of 8 and activation checkpointing. Its weights are in our precision, not its slower float32."""
    model = _with_lora(task, None, float32_adapter=True)
    return _trl(task, model, min(8, task.rows_per_step), bf16=task.dtype == torch.bfloat16)


def trl_tuned(task: Task, attention: str, trainer: type[SFTTrainer] = SFTTrainer, precise: bool = False) -> SFTTrainer:
    """One row a pass, so no padding; no checkpointing; compiled layers; our allocator setting.

    The adapter has 16 bits, which is fastest; with `precise` it has TRL's usual 32, which lose no small update.
    """
    loading.keep_freed_memory()
    model = _with_lora(task, attention, float32_adapter=precise)
    for layer in model.get_base_model().model.layers:
        layer.compile(dynamic=True)
    bf16 = precise and task.dtype == torch.bfloat16
    return _trl(task, model, 1, trainer, ddp_find_unused_parameters=False, activation_checkpointing=False, bf16=bf16)


def trl_packed(task: Task, compiled: bool = False) -> SFTTrainer:
    """For a GPU: about 4,096 tokens a pass without padding or checkpointing, and FlashAttention if present.

    The layers are compiled as ours are, or else use Liger's kernels if present.
    """
    fused = "flash_attention_2" if find_spec("flash_attn") else "flex_attention"
    model = _with_lora(task, fused if DEVICE.type == "cuda" else "eager", float32_adapter=False)
    mean_length = sum(len(row.tokens) for row in task.rows) / len(task.rows)
    sizes = [size for size in range(1, task.rows_per_step + 1) if task.rows_per_step % size == 0]
    size = max(size for size in sizes if size == 1 or size * mean_length <= 4096)
    liger = {"use_liger_kernel": True} if DEVICE.type == "cuda" and find_spec("liger_kernel") and not compiled else {}
    for layer in model.get_base_model().model.layers if compiled else ():
        layer.forward = torch._dynamo.config.patch(specialize_float=True)(torch.compile(layer.forward, dynamic=True))
    return _trl(task, model, size, padding_free=True, activation_checkpointing=False, bf16=False, **liger)


class _ShortHead(SFTTrainer):
    """Not stock: projects only the trained positions, as TRL does on a GPU."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        (row,) = batching.rows_of(inputs)
        model.device = DEVICE
        return plain.row_losses(model, row).sum() * self.args.world_size / num_items_in_batch


def _with_lora(task: Task, attention: str | None, *, float32_adapter: bool) -> Any:
    base = task.load()
    if attention:
        base.set_attn_implementation(attention)
    set_seed(task.shared_settings["seed"])
    config = LoraConfig(task_type="CAUSAL_LM", **task.lora.model_dump())
    return get_peft_model(base, config, autocast_adapter_dtype=float32_adapter)


def _trl(task: Task, model: Any, batch: int, trainer: type[SFTTrainer] = SFTTrainer, **settings: Any) -> SFTTrainer:
    tokens, labels = zip(*(row.labelled() for row in task.rows), strict=True)
    dataset = Dataset.from_dict({"input_ids": list(tokens), "labels": list(labels)})
    args = SFTConfig(
        str(task.folder),
        max_length=None,  # the default would cut the rows, and so do less work
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=task.rows_per_step // batch // int(os.environ.get("WORLD_SIZE", "1")),
        **task.shared_settings,
        **settings,
    )
    return trainer(model, args, train_dataset=dataset, processing_class=_tokenizer())


CONTENDERS: dict[str, Callable[[Task], SFTTrainer]] = {
    "tooltune": tooltune,
    "frozen-products": partial(tooltune, trainer=FrozenProducts),
    "trl-defaults": trl_defaults,
    "trl-tuned-sdpa": partial(trl_tuned, attention="sdpa"),
    "trl-tuned-eager": partial(trl_tuned, attention="eager"),
    "trl-tuned-precise": partial(trl_tuned, attention="eager", precise=True),
    "trl-tuned-2-ranks": partial(trl_tuned, attention="eager"),
    "trl-tuned-2-ranks-sdpa": partial(trl_tuned, attention="sdpa"),
    "trl-tuned-2-ranks-short-head": partial(trl_tuned, attention="eager", trainer=_ShortHead),
    "trl-packed": trl_packed,
    "trl-packed-compiled": partial(trl_packed, compiled=True),
}


def ranks(name: str) -> int:
    """Gloo ranks that share the CPU's threads."""
    return 2 if "2-ranks" in name else 1
