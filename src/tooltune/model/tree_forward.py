"""Makes a transformers causal model take a prefix tree in place of a padded batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tooltune.chat.prefix_tree import Ints, PrefixTree
from tooltune.model import attention, head
from tooltune.model.flex import FlexAttender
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


def use_prefix_tree(model: Any, kernels: Kernels = Kernels()) -> None:  # noqa: B008  (immutable)
    """From here on, call `model(tree=...)`. Its first `recomputed_layers` keep no activations for the backward pass.

    The work is inside `forward` because DDP and FSDP act only on calls that pass through it.
    """
    model.set_attn_implementation(attention.IMPLEMENTATION)
    streamline_norms(model)
    streamline_adapters(model)
    for index, layer in enumerate(model.model.layers):
        # The layers share their code, and so one compiled graph for every length.
        inner = torch.compile(layer.forward, dynamic=True) if kernels.layers else layer.forward
        layer.forward = partial(_layer_forward, inner, index)
    model.forward = partial(_forward, model, FlexAttender if kernels.attention else attention.TreeAttender)


def is_on_tree(model: Any) -> bool:
    return bool(model.config._attn_implementation == attention.IMPLEMENTATION)


def final_states(
    model: Any,
    tokens: Ints | Tensor,
    positions: Ints | Tensor,
    attender: attention.Attender,
    recomputed_layers: int = 0,
) -> Tensor:
    return model.model(
        input_ids=torch.as_tensor(tokens, device=model.device)[None],
        position_ids=torch.as_tensor(positions, device=model.device)[None],
        use_cache=False,
        attender=attender,
        recomputed_layers=recomputed_layers,
    ).last_hidden_state[0]


def _layer_forward(
    inner: Callable[..., Tensor], index: int, hidden: Tensor, *, recomputed_layers: int, **others: Any
) -> Tensor:
    # Outside the compiled function: inside it, a checkpoint around a graph break would run uncompiled.
    if index < recomputed_layers:
        return checkpoint(partial(inner, **others), hidden, use_reentrant=False)
    return inner(hidden, **others)


def _forward(
    model: Any,
    make_attender: Callable[[PrefixTree], attention.TreeAttender],
    *,
    tree: PrefixTree,
    attender: attention.TreeAttender | None = None,
    recomputed_layers: int = 0,
    **_: Any,
) -> TreeOutput:
    attender = attender or make_attender(tree)
    first = attender.first
    # Each piece chooses its own precision, and autocast would choose again.
    with torch.autocast(model.device.type, enabled=False):
        hidden = final_states(model, tree.tokens[first:], tree.positions[first:], attender, recomputed_layers)
        predictors = hidden.index_select(0, torch.as_tensor(tree.predictors - first, device=hidden.device))
        targets = torch.as_tensor(tree.targets, device=hidden.device)
        softcap = getattr(model.config, "final_logit_softcapping", None)
        return TreeOutput(*head.score_targets(predictors, model.lm_head.weight, targets, softcap))
