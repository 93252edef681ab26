"""TRL's SFTTrainer, with each batch run as a prefix tree."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from datasets import Dataset
from torch import Tensor, distributed
from torch.utils.data import DataLoader
from transformers import PrinterCallback, ProgressCallback
from trl import SFTConfig, SFTTrainer

from tooltune.chat.prefix_tree import PrefixTree, build_tree
from tooltune.config import TrainingSettings
from tooltune.errors import Diverged, UserError
from tooltune.model.attention import TreeAttender
from tooltune.model.tree_forward import is_on_tree
from tooltune.training import batching, lanes, sharding
from tooltune.training.trainee import Trainee
from tooltune.training.validation import Validation


class TreeTrainer(SFTTrainer):
    """`train` is a token table. The loss is the mean over the trained tokens of the whole step, on all ranks."""

    def __init__(
        self,
        trainee: Trainee,
        args: SFTConfig,
        tokenizer: Any,
        settings: TrainingSettings,
        train: Dataset,
        validation: Validation | None = None,
    ) -> None:
        self._trainee, self._settings, self._validation = trainee, settings, validation
        self._weights: list[Any] = [parameter for parameter in trainee.model.parameters() if parameter.requires_grad]
        self._is_on_tree, self._is_sharded = is_on_tree(trainee.model), sharding.shards() > 1
        in_float32 = [weight.data for weight in self._weights]
        collator = batching.RankCollator(args.process_index, args.world_size)
        super().__init__(trainee.model, args, collator, train, processing_class=tokenizer)
        for weight, values in zip(self._weights, in_float32, strict=True):
            weight.data = values  # over NF4, TRL casts the adapter to bfloat16, where small updates are lost
        for printer in (PrinterCallback, ProgressCallback):  # they write to standard output
            self.remove_callback(printer)
        self._lanes = lanes.Lanes() if trainee.allows_lanes else None
        self._token_counts = torch.zeros(2, dtype=torch.int64)
        self._logged_at = time.perf_counter()

    def get_train_dataloader(self) -> DataLoader:
        """Every rank draws the whole batch, and the collator takes its share."""
        args = self.args
        loader: DataLoader = DataLoader(
            self.train_dataset,  # type: ignore[arg-type]
            args.per_device_train_batch_size * args.world_size,
            shuffle=True,
            collate_fn=self.data_collator,
            drop_last=args.dataloader_drop_last,
            generator=torch.Generator(),  # or each epoch's start would draw from dropout's random numbers
        )
        if not len(loader):
            raise UserError("training.dataloader_drop_last leaves no batch: there are fewer rows than one holds.")
        seed = args.seed if args.data_seed is None else args.data_seed
        return prepare_data_loader(loader, num_processes=1, process_index=0, use_seedable_sampler=True, data_seed=seed)

    def training_step(self, model: Any, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        if not model.training:
            model.train()
        step = self._tree_step if self._is_on_tree else self._plain_step
        loss, computed_tokens = step(model, inputs, num_items_in_batch)
        self._token_counts += torch.tensor([int(inputs["attention_mask"].sum()), computed_tokens])
        if self._is_sharded and self.accelerator.sync_gradients:
            sharding.average_gradients(self._weights)
        return loss

    def _tree_step(self, model: Any, inputs: dict[str, Tensor], trained_tokens: Any) -> tuple[Tensor, int]:
        rows, budget = batching.rows_of(inputs), self._settings.max_tokens_per_pass
        planned = lanes.plan(rows, budget) if self._lanes else lanes.Plan([batching.even_passes(rows, budget)])

        def loss_of(tree: PrefixTree, attender: TreeAttender | None = None) -> Tensor:
            recomputed = self._trainee.layers_to_recompute(planned.nodes_held(tree))
            output = model(tree=tree, attender=attender, recomputed_layers=recomputed)
            # The count covers every rank, and their gradients are averaged.
            return output.losses.sum() * self.args.world_size / trained_tokens

        def run(tree: PrefixTree) -> Tensor:
            loss = loss_of(tree)
            self.accelerator.backward(loss)
            return loss.detach()

        if self._lanes and len(planned.lanes) > 1:
            return self._lanes.backward(planned, loss_of, self._weights), planned.nodes
        trees = self._in_step(planned.lanes[0], build_tree([batching.FILLER]))
        return self._accumulate(model, trees, run), planned.nodes

    def _plain_step(self, model: Any, inputs: dict[str, Tensor], trained_tokens: Any) -> tuple[Tensor, int]:
        batches = batching.padded_passes(inputs, self._settings.max_tokens_per_pass)
        run = partial(super().training_step, model, num_items_in_batch=trained_tokens)
        loss = self._accumulate(model, self._in_step(batches, batching.padded([batching.FILLER])), run)
        return loss, int(inputs["attention_mask"].sum())

    def _in_step[T](self, passes: list[T], filler: T) -> list[T]:
        """Sharded layers and TRL's metrics talk to the other ranks in each pass, so all must make equally many."""
        if self._is_on_tree and not self._is_sharded:
            return passes
        return [filler] * (self.most_of_ranks(len(passes)) - len(passes)) + passes

    def _accumulate[T](self, model: Any, passes: list[T], run: Callable[[T], Tensor]) -> Tensor:
        total = torch.zeros((), device=self.args.device)
        for number, one in enumerate(passes, 1):
            # DDP exchanges gradients in the last pass only.
            with nullcontext() if number == len(passes) else self.accelerator.no_sync(model):
                total += run(one)
        return total

    def most_of_ranks(self, value: int) -> int:
        if self.args.world_size == 1:
            return value
        most = torch.tensor(int(value), device=self.args.device)
        distributed.all_reduce(most, distributed.ReduceOp.MAX)
        return int(most)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """Every rank takes a share of the rows."""
        assert self._validation is not None
        model: Any = self.model.eval()  # type: ignore[union-attr]
        started = time.perf_counter()
        with torch.no_grad():
            if self._is_sharded:
                sums = self._validation.loss_alone(model, self._in_step)
            else:
                sums = self._validation.with_calls(model.get_base_model())
        model.train()
        totals = torch.tensor(sums, dtype=torch.float64, device=self.args.device)
        loss, tokens, right, due = self.accelerator.reduce(totals, "sum").tolist()
        metrics = {"eval_loss": loss / tokens} | ({"eval_call_accuracy": right / due} if due else {})
        self._logged_at += time.perf_counter() - started
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """All ranks have the same norm, so they stop together, and before the optimizer spoils the weights."""
        norm = super()._get_grad_norm(model, grad_norm)
        if not math.isfinite(norm):
            raise Diverged(self.state.global_step + 1)
        return norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if not math.isfinite(logs.get("loss", logs.get("eval_loss", 0))):
            raise Diverged(self.state.global_step)
        if "loss" in logs:
            tokens, distinct = self.accelerator.reduce(self._token_counts.to(self.args.device), "sum").tolist()
            now = time.perf_counter()
            logs |= {"seconds": now - self._logged_at, "tokens": tokens, "distinct_tokens": distinct}
            self._token_counts.zero_()
            self._logged_at = now
        super().log(logs, start_time)

    def floating_point_ops(self, inputs: Any) -> int:
        """The Trainer's estimate counts padding and shared tokens, and walks every parameter at each step."""
        return 0

    def _send_telemetry(self) -> None:
        """Nothing is uploaded unless the user asks."""
