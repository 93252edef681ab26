"""`tooltune eval` and `tooltune score`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tooltune.cli.options import MODEL_KINDS, ApiKeyEnv, Json, ModelName, Overrides
from tooltune.console import command
from tooltune.errors import UserError

if TYPE_CHECKING:
    from tooltune.config import Recipe


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_KINDS)],
    overrides: Overrides = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE", help="Rows to score, a BFCL folder, or `bfcl`. [default: the run's validation rows]"
        ),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Another model, to compare turn by turn.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Folder for predictions and the report. [default: in evals/]")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace other results in that folder.")] = False,
    model_name: ModelName = None,
    api_key_env: ApiKeyEnv = "OPENAI_API_KEY",
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests to a server at a time.")] = 8,
    as_json: Json = False,
) -> None:
    """Score every assistant turn, and write predictions and a report. An interrupted evaluation continues."""
    with command():
        recipe = settings_for(model, data, overrides or [], "eval")
        from tooltune.cli.metrics_report import print_metrics
        from tooltune.eval import command as evaluation
        from tooltune.eval.subjects import ServerOptions

        options = ServerOptions(model_name, api_key_env, concurrency)
        outcome = evaluation.evaluate(model, baseline, recipe, options, output, overwrite=overwrite)
        if as_json:
            print(json.dumps(outcome.to_json()))
            return
        sides = ({"Baseline": outcome.baseline} if outcome.baseline else {}) | {"Model": outcome.metrics}
        print_metrics(sides, outcome.comparison)
        print("The report is {report}, and the predictions are in {predictions}.".format(**outcome.to_json()))


def settings_for(model: str, data: str | None, overrides: list[str], origin: str) -> Recipe:
    """For a model that is not trained here. One inside a run takes that run's rows and limits."""
    from tooltune.inference.local_model import run_around
    from tooltune.recipe_file import load_recipe, make_recipe

    values: dict = {"output_dir": "", "model": {"name": model}, "data": {"train": data}}
    if run := run_around(Path(model)):
        own = load_recipe(str(run.config))
        values["model"]["quantization"] = own.model.quantization
        values |= own.model_dump(include={"eval", "export"})
        values["training"] = own.training.model_dump(include={"bf16", "max_length", "max_tokens_per_pass"})
        values["data"]["train"] = data or str(run.data / "validation.jsonl")
    elif not data:
        raise UserError("Name the rows to score with --data.")
    return make_recipe(values, overrides, origin)


def score(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rows with `tools`, `expected` and `output`.")],
    call_prefix: Annotated[
        str | None, typer.Option(help="What starts a call in the outputs. [default: as they show]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score outputs that were saved, with the matcher of `tooltune eval`."""
    with command():
        from tooltune.eval.metrics import summarize
        from tooltune.eval.saved import score_file

        predictions = score_file(file, call_prefix)
        metrics = summarize(predictions)
        if as_json:
            rows = [{key: row[key] for key in ("row", "correct", "reason", "detail")} for row in predictions]
            print(json.dumps(metrics | {"rows": rows}))
            return
        from tooltune.cli.metrics_report import print_metrics

        print_metrics({"Outputs": metrics}, {})
