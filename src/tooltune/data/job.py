"""A recipe with what every stage needs from it: the run folder, the base model's files and the tokenizer."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property

from tooltune.chat.tokenizer import ChatTokenizer
from tooltune.config import Recipe
from tooltune.console import log
from tooltune.data import stage
from tooltune.data.augment.rows import augmented, describe
from tooltune.data.build import BuiltData, Inputs, build, max_length
from tooltune.data.packing import Packer
from tooltune.errors import UserError
from tooltune.run_folder import RunFolder, Stage, write_json_lines

Approval = Callable[[dict[str, str]], None]


class Job:
    def __init__(self, recipe: Recipe) -> None:
        self.run = RunFolder(recipe.output_dir)
        self.recipe = self.run.with_own_defaults(recipe)
        self.model = self.run.base_model(recipe)
        self.data = stage.StoredData(self.run.data)

    @cached_property
    def tokenizer(self) -> ChatTokenizer:
        return ChatTokenizer(self.model, self.recipe.format)

    def prepare_data(self, approve: Approval) -> None:
        """Brings `data/` up to date. Before it does, `approve` gets the digest of each split, and may raise."""
        inputs = Inputs.locate(self.recipe.data)
        data_stage = stage.data_stage(self.recipe, self.run, self.model, inputs)
        if data_stage.is_current:
            approve(self.data.summary["digests"])
            self.run.claim(self.recipe, self.model)
            log.info("data: current")
            return
        recipe = self.recipe
        packer = Packer(recipe.format, recipe.data.seed, self.tokenizer, max_length(recipe, self.model))
        with ExitStack() as stack:
            built = stack.enter_context(build(inputs, recipe.data.validation_fraction, packer))
            if not built.problem(recipe.data.max_rejected_fraction):
                built = stack.enter_context(augmented(built, recipe.augment, packer))
            self._keep(built, data_stage, approve)

    def _keep(self, built: BuiltData, data_stage: Stage, approve: Approval) -> None:
        problem = built.problem(self.recipe.data.max_rejected_fraction)
        if not problem:
            approve(stage.digests(built))
        if not problem or not self.run.config.exists():
            self.run.claim(self.recipe, self.model)
        write_json_lines(self.run.rejected, built.ledger.entries)
        listed = f" Each row that was left out is in {self.run.rejected}." if built.ledger.entries else ""
        if problem:
            raise UserError(problem + listed)
        with data_stage.writing() as folder:
            stage.save(built, folder)
        log.info("data: %s.%s", built.describe(), listed)
        log.info("augment: %s", describe(built))
