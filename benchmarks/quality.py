"""BFCL scores of a recipe's base model, of plain SFT in stock TRL, and of the recipe itself.

    python -m benchmarks.quality RECIPE [key=value ...] --bfcl FOLDER [--sides NAME ...] [--plain-steps N] [--pace N]

Plain SFT gets the recipe's rows without augmentation, in the same order, with its prompt format, labels, adapter and
schedule. Results are kept in the recipe's `output_dir`, with `-quality` added, and a second call reuses them.
"""

import argparse
import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import mean

from benchmarks.contenders import CONTENDERS, Task
from benchmarks.measuring import tooltune
from benchmarks.models import Pretrained
from benchmarks.stepping import Step, Stopwatch
from benchmarks.training import race
from tooltune.chat.token_rows import TokenRow
from tooltune.config import Recipe
from tooltune.data.job import Job
from tooltune.data.packing import token_rows
from tooltune.eval import statistics
from tooltune.model import loading
from tooltune.recipe_file import load_recipe

SIDES = ("base", "plain", "tooltune")
_PEER = "trl-tuned-precise"
_CALLING = ("simple", "multiple", "parallel", "parallel_multiple")
_MEANS = {"Mean of the four call categories": _CALLING, "Mean of all five": (*_CALLING, "irrelevance")}
_SCHEDULE = {"learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "seed"}


def _records(recipe: Recipe) -> list[list[TokenRow]]:
    job = Job(recipe)
    job.prepare_data(lambda _: None)
    return list(map(token_rows, job.data.tokens("train").to_pylist()))


def _plain_task(recipe: Recipe, folder: Path) -> Task:
    rows, settings = [row for record in _records(recipe) for row in record], recipe.training
    size = settings.per_device_train_batch_size
    steps = settings.max_steps if settings.max_steps > 0 else math.ceil(settings.num_train_epochs * len(rows) / size)
    shared = {"everyones_settings": settings.model_dump(include=_SCHEDULE), "lora": recipe.lora}
    return Task(Pretrained(Job(recipe).model), rows, size, steps, folder, loading.choose_dtype(settings), **shared)


def pace(plain: Recipe, recipe: Recipe, steps: int) -> list[float]:
    """Seconds a step of each side on its own rows, taking turns, so that a change in the machine's speed meets both."""
    with tempfile.TemporaryDirectory() as folder:
        task = replace(_plain_task(plain, Path(folder)), steps=steps + 1, records=_records(recipe))
        return [result.step_seconds for result in race(task, task.rows[:1], [_PEER, "tooltune"])]


def train_plain(recipe: Recipe, folder: Path) -> None:
    trainer = CONTENDERS[_PEER](_plain_task(recipe, folder))
    folder.mkdir(exist_ok=True)
    with (folder / "log.jsonl").open("w") as log:

        def record(step: Step | None) -> None:
            if step:
                print(json.dumps(step._asdict()), file=log, flush=True)

        Stopwatch(trainer, record)
        trainer.train()
    trainer.model.save_pretrained(folder / "adapter")


def training_cell(folder: Path) -> str:
    """Without the first step, in which TRL's side compiles."""
    lines = map(json.loads, (folder / "log.jsonl").read_bytes().splitlines())
    seconds = [line["seconds"] for line in lines if "seconds" in line]
    return f"{len(seconds)} steps, {sum(seconds[1:]) / 60:.1f} min"


def score_cell(counts: list[tuple[int, int]]) -> str:
    """A mean's interval joins its categories' Wilson intervals by squaring and adding, as Newcombe does."""
    rates = [hits / total for hits, total in counts]
    reaches = zip(
        *([abs(end - hits / total) for end in statistics.wilson(hits, total)] for hits, total in counts), strict=True
    )
    below, above = (math.hypot(*reach) / len(counts) for reach in reaches)
    return f"{100 * mean(rates):.1f} ({100 * (mean(rates) - below):.1f} to {100 * (mean(rates) + above):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--bfcl", required=True, help="a folder with the five categories")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--plain-steps", type=int, help="fewer than the recipe's, to give both sides the same time")
    parser.add_argument("--pace", type=int, help="only time this many steps of each side, taking turns")
    arguments = parser.parse_args()

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    root = Path(f"{recipe.output_dir}-quality")
    unchanged = ["augment={mode: none}", f"output_dir={root / 'rows'}"]
    unchanged += [f"training.max_steps={arguments.plain_steps}"] if arguments.plain_steps else []
    plain = load_recipe(arguments.recipe, arguments.overrides + unchanged)
    if arguments.pace:
        print("Seconds a step: plain {:.2f}, tooltune {:.2f}".format(*pace(plain, recipe, arguments.pace)))
        return
    models = {"base": recipe.model.name, "plain": root / "plain/adapter", "tooltune": recipe.output_dir}
    layout = [f"format.{key}={value}" for key, value in recipe.format.model_dump(exclude_defaults=True).items()]
    training, counts = {"base": ""}, {}
    for side in arguments.sides:
        if side == "tooltune":
            tooltune("train", arguments.recipe, *arguments.overrides)
            training[side] = training_cell(recipe.output_dir)
        elif side == "plain":
            if not (root / "plain/adapter").exists():
                train_plain(plain, root / "plain")
            training[side] = training_cell(root / "plain")
        options = ["--data", arguments.bfcl, "-o", root / f"bfcl-{side}", "--json", "eval.max_new_tokens=64"]
        scores = json.loads(tooltune("eval", models[side], *options, *layout))["bfcl"]
        counts[side] = {name: category["counts"]["strict_accuracy"] for name, category in scores.items()}

    print(f"| | {' | '.join(counts)} |\n|{'---|' * (len(counts) + 1)}")
    print(f"| Training | {' | '.join(training[side] for side in counts)} |")
    for title, names in ({name: [name] for name in (*_CALLING, "irrelevance")} | _MEANS).items():
        print(f"| {title} | {' | '.join(score_cell([own[name] for name in names]) for own in counts.values())} |")


if __name__ == "__main__":
    main()
