"""The least that a CPU step can cost: the frozen weights' matrix products, and nothing else."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from tooltune.chat.prefix_tree import build_tree
from tooltune.model.head import CPU_CHUNK_LOGITS
from tooltune.training import batching
from tooltune.training.trainer import TreeTrainer


class FrozenProducts(TreeTrainer):
    """Trains nothing. Each thread takes an even share of the distinct tokens, forward and backward."""

    def _tree_step(self, model: Any, inputs: dict[str, Tensor], trained_tokens: Any) -> tuple[Tensor, int]:
        tree, base, threads = build_tree(batching.rows_of(inputs)), model.get_base_model(), torch.get_num_threads()
        linears = [module for module in base.model.modules() if isinstance(module, nn.Linear)]
        work = [(linear.weight, len(tree) // threads) for linear in linears if not linear.weight.requires_grad]
        chunks = torch.arange(len(tree.targets) // threads).split(CPU_CHUNK_LOGITS // len(base.lm_head.weight))
        work += [(base.lm_head.weight, len(chunk)) for chunk in chunks]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_multiply, [work] * threads))
        torch.set_num_threads(threads)
        return torch.zeros(()), len(tree)


def _multiply(work: list[tuple[Tensor, int]]) -> None:
    torch.get_num_threads()  # a thread's first use of torch sets the default, which would undo the next line
    torch.set_num_threads(1)
    states = {(count, weight.shape[1]): weight for weight, count in work}
    states = {shape: like.new_ones(shape) for shape, like in states.items()}
    for weight, count in work:
        states[count, weight.shape[1]] @ weight.T @ weight
