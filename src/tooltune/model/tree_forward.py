"""Makes a transformers causal model take a prefix tree in place of a padded batch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint

from tooltune.chat.prefix_tree import Ints, PrefixTree
from tooltune.model import attention, flex, head
from tooltune.model.lora import streamline_adapters
from tooltune.model.norm import streamline_norms


class TreeOutput(NamedTuple):
    """One entry per (node, target) pair of the tree."""

    losses: Tensor
    likeliest: Tensor  # empty while training


class Kernels(NamedTuple):
    """What is compiled."""

    attention: bool = False
    layers: bool = False


class _Plan(NamedTuple):
    """How one pass runs the layers."""

    masks: Callable[[int | None], BlockMask] | None = None  # by window; with them FlexAttention replaces the attender
    is_compiled: bool = False
    recomputed_layers: int = 0


def use_prefix_tree(model: Any, kernels: Kernels = Kernels()) -> None:  # noqa: B008  (immutable)
    """From here on, call `model(tree=...)`. Its first `recomputed_layers` keep no activations for the backward pass.

    The work is inside `forward` because DDP and FSDP act only on calls that pass through it.
    """
    model.set_attn_implementation(attention.IMPLEMENTATION)
    if not kernels.layers:  # the compiler fuses the stock ones, and torch 2.11 cannot trace ours
        streamline_norms(model)
    streamline_adapters(model)
    for index, layer in enumerate(model.model.layers):
        # The layers share their code, and so one compiled graph for every length.
        compiled = torch.compile(layer.forward, dynamic=True) if kernels.layers else layer.forward
        window = getattr(layer.self_attn, "sliding_window", None)
        layer.forward = partial(_layer_forward, layer.forward, compiled, index, window)
    model.forward = partial(_forward, model, kernels)


def is_on_tree(model: Any) -> bool:
    return bool(model.config._attn_implementation == attention.IMPLEMENTATION)


def final_states(
    model: Any,
    tokens: Ints | Tensor,
    positions: Ints | Tensor,
    attender: attention.Attender,
    plan: _Plan = _Plan(),  # noqa: B008  (immutable)
) -> Tensor:
    return model.model(
        input_ids=torch.as_tensor(tokens, device=model.device)[None],
        position_ids=torch.as_tensor(positions, device=model.device)[None],
        use_cache=False,
        attender=attender,
        plan=plan,
    ).last_hidden_state[0]


def _layer_forward(
    uncompiled: Callable[..., Tensor],
    compiled: Callable[..., Tensor],
    index: int,
    window: int | None,
    hidden: Tensor,
    *,
    plan: _Plan,
    **others: Any,
) -> Tensor:
    others["attention_mask"] = plan.masks and plan.masks(window)
    inner = partial(compiled if plan.is_compiled else uncompiled, **others)
    if plan.is_compiled and not hidden.requires_grad:  # or the first layer would need a graph of its own
        hidden = hidden.detach().requires_grad_()
    # Outside the compiled function: inside it, a checkpoint around a graph break would run uncompiled.
    return checkpoint(inner, hidden, use_reentrant=False) if index < plan.recomputed_layers else inner(hidden)


def _forward(
    model: Any,
    kernels: Kernels,
    *,
    tree: PrefixTree,
    attender: attention.TreeAttender | None = None,
    recomputed_layers: int = 0,
    **_: Any,
) -> TreeOutput:
    # Validation and trees of a single block are too little work to pay for compilations of their own.
    if not torch.is_grad_enabled() or (kernels.attention and len(tree) <= flex.BLOCK):
        kernels = Kernels()
    masks = cache(partial(flex.block_mask, tree, device=model.device)) if kernels.attention else None
    attender, plan = attender or attention.TreeAttender(tree), _Plan(masks, kernels.layers, recomputed_layers)
    first = attender.first
    # Copied now: after the layers, each copy would wait for the GPU to finish them.
    predictors, targets = (
        torch.as_tensor(ints, device=model.device) for ints in (tree.predictors - first, tree.targets)
    )
    # Each piece chooses its own precision, and autocast would choose again. FlexAttention fails on a symbolic scale.
    with torch.autocast(model.device.type, enabled=False), torch._dynamo.config.patch(specialize_float=True):
        hidden = final_states(model, tree.tokens[first:], tree.positions[first:], attender, plan)
        softcap = getattr(model.config, "final_logit_softcapping", None)
        return TreeOutput(
            *head.score_targets(hidden.index_select(0, predictors), model.lm_head.weight, targets, softcap)
        )
