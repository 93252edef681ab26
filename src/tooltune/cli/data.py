"""`tooltune data check`, `convert` and `show`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tooltune.cli.options import Json, Overrides
from tooltune.console import command, log
from tooltune.errors import UserError

if TYPE_CHECKING:
    from tooltune.data.inspection import Inspection

app = typer.Typer(help="Check, convert or look at tool-calling data.", no_args_is_help=True, rich_markup_mode=None)

_NO_MODEL = "-"  # a recipe must name one

SourceName = Annotated[str, typer.Argument(metavar="SOURCE", help="A file, a folder, a hub dataset, or a recipe.")]
ModelName = Annotated[str | None, typer.Option("--model", help="Hub id or folder of the model to tokenize for.")]


@app.command()
def check(
    source: SourceName,
    overrides: Overrides = None,
    model: ModelName = None,
    rejected: Annotated[
        Path | None, typer.Option(help="JSONL file for every row that is left out, with its cause.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Count the rows, say which are rejected and why, and describe the rest. Fails if too many are rejected."""
    with command():
        inspection = _inspect(source, overrides, model)
        from tooltune.cli.data_report import print_report
        from tooltune.data.report import report

        with inspection.build() as built:
            findings = report(built, inspection.recipe, is_tokenized=inspection.tokenizer is not None)
        if rejected:
            inspection.write(rejected, built.ledger.entries)
        if as_json:
            print(json.dumps(findings))
        else:
            print_report(built.describe(), findings)
        if problem := built.ledger.too_many_rejected(inspection.recipe.data.max_rejected_fraction):
            raise UserError(problem)


@app.command()
def convert(
    source: SourceName,
    output: Annotated[Path, typer.Option("--output", "-o", help="JSONL file to write.")],
    overrides: Overrides = None,
) -> None:
    """Write the valid rows as OpenAI `messages` and `tools`, in source order."""
    with command():
        log.info("%s", _inspect(source, overrides, None).convert(output))


@app.command()
def show(
    source: SourceName,
    overrides: Overrides = None,
    model: ModelName = None,
    row: Annotated[
        int | None, typer.Option(min=1, help="Row number, as `check` gives it. [default: the first valid row]")
    ] = None,
) -> None:
    """Print one row as the model sees it, with the trained tokens marked."""
    with command():
        inspection = _inspect(source, overrides, model)
        from tooltune.cli.data_report import print_example

        if inspection.tokenizer is None:
            raise UserError("Name the model whose view to show, with --model.")
        print_example(inspection.example(row), inspection.tokenizer)


def _inspect(source: str, overrides: list[str] | None, model: str | None) -> Inspection:
    from tooltune.recipe_file import is_recipe, load_recipe, make_recipe
    from tooltune.run_folder import RunFolder

    overrides = [*(overrides or []), *([f"model.name={model}"] if model else [])]
    if is_recipe(source):
        recipe = load_recipe(source, overrides)
        recipe = RunFolder(recipe.output_dir).with_own_defaults(recipe)
    else:
        recipe = make_recipe(
            {"output_dir": "", "model": {"name": _NO_MODEL}, "data": {"train": source}}, overrides, source
        )
    from tooltune.data.inspection import Inspection

    return Inspection(recipe, has_model=recipe.model.name != _NO_MODEL)
