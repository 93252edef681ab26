"""Validation loss and accuracy of one recipe under other settings.

    python -m benchmarks.settings RECIPE [key=value ...] --trials 'key=value ...' ['key=value ...' ...] [--harder]

With `--harder`, half of the validation rows get distractors and each gets a refusal, the same for every trial.
"""

import argparse
import json
import shlex
import tempfile
from pathlib import Path

from benchmarks.measuring import tooltune
from tooltune.data.job import Job
from tooltune.recipe_file import load_recipe

_HARDER = ["augment={mode: all, distractors: 0.5, refusals: 1, reorder: 1, mask_names: 0, repeats: 0}"]
_RATES = ("call_accuracy", "called_when_due", "silent_when_not_due")


def validation_rows(recipe: list[str], folder: Path, *, harder: bool) -> Path:
    def built(name: str, overrides: list[str]) -> Path:
        job = Job(load_recipe(recipe[0], [*recipe[1:], *overrides, f"output_dir={folder / name}"]))
        job.prepare_data(lambda _: None)
        return job.run.data

    rows = built("split", ["augment={mode: none}"]) / "validation.jsonl"
    # Only training rows are augmented, so the validation rows are read as the training rows of another run.
    return built("harder", [f"data.train={rows}", *_HARDER]) / "train.jsonl" if harder else rows


def trial(recipe: list[str], overrides: str, rows: Path) -> str:
    with tempfile.TemporaryDirectory() as run:
        tooltune("train", *recipe, *shlex.split(overrides), f"output_dir={run}", "training.eval_strategy=no")
        scores = json.loads(tooltune("eval", run, "--data", rows, "-o", Path(run, "scores"), "--json"))
        log = map(json.loads, Path(run, "log.jsonl").read_bytes().splitlines())
        tokens = sum(line.get("distinct_tokens", 0) for line in log)
    rates = ("" if scores[name] is None else "{} of {}".format(*scores["counts"][name]) for name in _RATES)
    return f"| `{overrides}` | {tokens:,} | {scores['loss']:.4f} | {' | '.join(rates)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="+", help="a recipe, and the overrides that all trials share")
    parser.add_argument("--trials", nargs="+", required=True)
    parser.add_argument("--harder", action="store_true")
    arguments = parser.parse_args()
    print("| Trial | Tokens computed | Loss | Right calls | Calls when due | None when not due |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        rows = validation_rows(arguments.recipe, Path(folder), harder=arguments.harder)
        for overrides in arguments.trials:
            print(trial(arguments.recipe, overrides, rows), flush=True)


if __name__ == "__main__":
    main()
