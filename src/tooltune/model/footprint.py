"""How much memory training takes, from a model's shape alone."""

import math
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from tooltune.config import LoraSettings
from tooltune.model import attention, head

GB = 10**9
_NF4_BYTES = 0.516  # four bits, and the quantised scale of each 64 weights
_ADAPTER_BYTES = 16  # a float32 weight, its gradient and Adam's two moments
_LOGIT_BYTES = 12  # a logit, in float32 once more, and the soft-cap's slope
_USABLE_SHARE = 0.85  # the rest is for fragmentation and the libraries' own buffers


@dataclass(frozen=True)
class Footprint:
    """Bytes on one device."""

    weights: float
    adapter: float
    logits: float
    layers: int
    kept_per_token: float  # by one layer, for the backward pass
    input_per_token: float  # all that a recomputed layer keeps

    @classmethod
    def of(
        cls, config: Any, lora: LoraSettings, dtype: torch.dtype, *, on_cpu: bool, nf4: bool = False, shards: int = 1
    ) -> Footprint:
        with torch.device("meta"):
            model: Any = AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict()))
        output, size = model.get_output_embeddings(), dtype.itemsize
        linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and m is not output}
        in_layers = sum(linear.weight.numel() for linear in linears.values())
        adapted = [m for name, m in linears.items() if lora.is_all_linear or name.endswith(tuple(lora.target_modules))]
        count = config.num_hidden_layers
        # Sharded layers are gathered two at a time.
        held = 1.0 if shards == 1 else 1 / shards + 2 / count
        weights = held * in_layers * (_NF4_BYTES if nf4 else size) + (model.num_parameters() - in_layers) * size

        def width(ends: str | tuple[str, ...], side: str) -> float:
            return sum(getattr(linear, side) for name, linear in linears.items() if name.endswith(ends)) / count

        def has(part: str) -> bool:
            return any(part in name for name, _ in model.named_modules())

        # A layer keeps what enters and leaves each projection, what enters each norm, and the gate's activation.
        kept = width("", "out_features") + width(("o_proj", "down_proj"), "in_features") + 2 * config.hidden_size
        kept += 2 * config.hidden_size * has("post_feedforward") + width(("q_proj", "k_proj"), "out_features") * has(
            "q_norm"
        )
        kept += width("gate_proj", "out_features") + len(adapted) / count * lora.r
        kept += 2 * sum(m.in_features for m in adapted) / count * (lora.lora_dropout > 0)
        if on_cpu and not getattr(config, "attn_logit_softcapping", None):
            kept += config.num_attention_heads * attention.MAX_KEYS_KEPT / 2
        return cls(
            weights,
            adapter=_ADAPTER_BYTES * lora.r * sum(m.in_features + m.out_features for m in adapted),
            logits=_LOGIT_BYTES * (head.CPU_CHUNK_LOGITS if on_cpu else head.GPU_CHUNK_LOGITS),
            layers=count,
            kept_per_token=kept * size,
            input_per_token=config.hidden_size * size,
        )

    def activations(self, tokens: int, recomputed_layers: int) -> float:
        # The layer whose turn it is holds its activations and their gradients.
        kept = (self.layers - recomputed_layers + 2) * self.kept_per_token
        return tokens * (kept + recomputed_layers * self.input_per_token) + self.logits

    def total(self, tokens: int, recomputed_layers: int) -> float:
        return self.weights + self.adapter + self.activations(tokens, recomputed_layers)

    def layers_to_recompute(self, tokens: int, memory: float) -> int:
        """The fewest with which a pass fits in `memory`, or all of them."""
        excess = self.total(tokens, 0) - _USABLE_SHARE * memory
        return min(self.layers, max(0, math.ceil(excess / tokens / (self.kept_per_token - self.input_per_token))))


def free_memory(device: torch.device, local_ranks: int = 1) -> float:
    """What this process has in tensors or can still get."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return psutil.virtual_memory().available / local_ranks
