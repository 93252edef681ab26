"""What a recipe's training would take, found without weights and without writing to the run folder."""

import math
from contextlib import ExitStack

import torch
from transformers import AutoConfig

from tooltune.chat.conversation import JsonObject
from tooltune.config import Recipe
from tooltune.data.augment.rows import augmented
from tooltune.data.inspection import Inspection
from tooltune.data.packing import token_rows
from tooltune.data.report import sampled_steps
from tooltune.errors import UserError
from tooltune.model import loading
from tooltune.model.footprint import GB, Footprint
from tooltune.model.support import check_trainable
from tooltune.run_folder import RunFolder
from tooltune.training import lanes
from tooltune.training.batching import even_passes
from tooltune.training.trainee import MemoryPlan


def estimate(recipe: Recipe) -> JsonObject:
    """For the devices that `tooltune train` would use. Token counts come from a sample of steps."""
    recipe = RunFolder(recipe.output_dir).with_own_defaults(recipe)
    training, inspection = recipe.training, Inspection(recipe, has_model=True)
    check_trainable(inspection.model, recipe)
    device = loading.choose_device(training)
    # A limit set on a machine with no GPU describes the GPU that the run is meant for.
    on_cpu = device.type == "cpu" and (training.use_cpu or not training.max_memory_gb)
    devices = torch.cuda.device_count() if device.type == "cuda" else 1
    dtype = loading.choose_dtype(training)
    if device.type == "cpu" and not on_cpu and training.bf16 is None:
        dtype = torch.bfloat16
    with ExitStack() as stack:
        built = stack.enter_context(inspection.build())
        if problem := built.problem(recipe.data.max_rejected_fraction):
            raise UserError(problem)
        built = stack.enter_context(augmented(built, recipe.augment, inspection.packer))
        longest = max(max(batch["length"].to_pylist()) for batch in built.columns(built.train))
        batches = sampled_steps(
            built, training.per_device_train_batch_size, lambda record: [row.labelled() for row in token_rows(record)]
        )
    sampled = min(len(built.train), len(batches) * training.per_device_train_batch_size)
    has_lanes = on_cpu and training.prefix_tree and not training.torch_compile and lanes.can_serve(recipe.lora)
    budget = training.max_tokens_per_pass
    planned = [lanes.plan(rows, budget) if has_lanes else lanes.Plan([even_passes(rows, budget)]) for rows in batches]
    trees = [(step, tree) for step in planned for lane in step.lanes for tree in lane]

    rows_per_batch = training.per_device_train_batch_size * devices
    batch_count = (math.floor if training.dataloader_drop_last else math.ceil)(len(built.train) / rows_per_batch)
    steps_per_epoch = max(1, math.ceil(batch_count / training.gradient_accumulation_steps))
    steps = training.max_steps if training.max_steps > 0 else math.ceil(training.num_train_epochs * steps_per_epoch)
    scale = steps / steps_per_epoch * min(len(built.train), batch_count * rows_per_batch) / sampled

    config, nf4 = AutoConfig.from_pretrained(inspection.model.folder), recipe.model.quantization == "nf4"
    footprint = Footprint.of(config, recipe.lora, dtype, on_cpu=on_cpu, nf4=nf4)
    plan, largest = MemoryPlan.of(footprint, training, device), max(longest, *(len(tree) for _, tree in trees))
    held = max(longest, *(step.nodes_held(tree) for step, tree in trees))
    recomputed = plan.layers_to_recompute(held)
    memory = {
        "weights": footprint.weights,
        "adapter": footprint.adapter,
        "activations": footprint.activations(held, recomputed),
        "total": footprint.total(held, recomputed),
        "available": plan.memory,
    }
    return {
        "rows": len(built.train),
        "devices": devices,
        "device": "CPU" if on_cpu else "GPU",
        "dtype": str(dtype).removeprefix("torch."),
        "steps": steps,
        "rows_per_step": rows_per_batch * training.gradient_accumulation_steps,
        "tokens": round(scale * sum(len(row.tokens) for rows in batches for row in rows)),
        "distinct_tokens": round(scale * sum(step.nodes for step in planned)),
        "largest_pass": largest,
        "layers": footprint.layers,
        "recomputed_layers": recomputed,
        "memory_gb": {name: round(size / GB, 2) for name, size in memory.items()},
        "fits": memory["total"] <= plan.memory,
    }
