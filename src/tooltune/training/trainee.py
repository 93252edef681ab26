"""Gets a base model ready to train: its adapter, the path that passes the self-check, its shards and its memory."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import set_seed
from trl import SFTConfig

from tooltune.config import LoraSettings, TrainingSettings
from tooltune.console import warn_once
from tooltune.model import loading, lora
from tooltune.model.footprint import GB, Footprint, free_memory
from tooltune.model.self_check import Choice, choose_path
from tooltune.model.tree_forward import Kernels, use_prefix_tree
from tooltune.training import lanes, sharding


@dataclass(frozen=True)
class MemoryPlan:
    footprint: Footprint
    memory: float
    forced: bool | None

    @classmethod
    def of(cls, footprint: Footprint, settings: TrainingSettings, device: torch.device) -> MemoryPlan:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        memory = settings.max_memory_gb * GB if settings.max_memory_gb else free_memory(device, ranks)
        return cls(footprint, memory, settings.activation_checkpointing)

    def layers_to_recompute(self, tokens: int) -> int:
        if self.forced is None:
            return self.footprint.layers_to_recompute(tokens, self.memory)
        return self.footprint.layers * self.forced


@dataclass(frozen=True)
class Trainee:
    model: Any
    kernels: Kernels | None  # None on the plain path
    plan: MemoryPlan
    allows_lanes: bool

    def layers_to_recompute(self, tokens: int) -> int:
        return self.plan.layers_to_recompute(tokens)


def prepare(base: Any, adapter: LoraSettings, settings: TrainingSettings, args: SFTConfig) -> Trainee:
    """To be sharded, `base` should be on the CPU; otherwise, on its device."""
    on_cpu, nf4 = args.device.type == "cpu", getattr(base, "is_loaded_in_4bit", False)
    if on_cpu:
        loading.keep_freed_memory()
    footprint = Footprint.of(base.config, adapter, base.dtype, on_cpu=on_cpu, nf4=nf4, shards=sharding.shards())
    set_seed(args.seed)
    model = lora.add_adapter(base, adapter).train()

    compiles = not on_cpu if settings.torch_compile is None else settings.torch_compile
    wanted = Kernels(attention=compiles and not on_cpu, layers=compiles)
    choices = gather_object([choose_path(base, wanted, args.device) if settings.prefix_tree else Choice(None)])
    kernels, notice = min(choices, key=lambda choice: (choice.kernels is not None, choice.kernels or ()))
    if notice:
        warn_once(notice)
    if kernels is None:
        args.activation_checkpointing = settings.activation_checkpointing is not False
    else:
        use_prefix_tree(base, kernels)
    if sharding.shards() > 1:
        sharding.shard(model, args.device)
    # DDP and compiled graphs each belong to one thread.
    allows_lanes = on_cpu and args.world_size == 1 and kernels == Kernels() and lanes.can_serve(adapter)
    return Trainee(model, kernels, MemoryPlan.of(footprint, settings, args.device), allows_lanes)
