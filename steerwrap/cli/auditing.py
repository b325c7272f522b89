"""The command that measures bias."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from steerwrap.cli import options, vectors
from steerwrap.cli.groups import Command

_LISTS = ("--tasks", "--attributes", "--methods")


class ListOptions(Command):
    """Takes `--tasks legal hiring` as well as `--tasks legal,hiring`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for argument in args:
            if len(joined) > 1 and joined[-2] in _LISTS and not argument.startswith("-"):
                argument = f"{joined.pop()},{argument}"
            joined.append(argument)
        return super().parse_args(ctx, joined)


def bias(
    loading: options.ModelOptions,
    out: options.Out,
    vector: Annotated[str | None, Option(metavar=vectors.FORM, help="Also measure under this vector.")] = None,
    mitigate: Annotated[bool, Option("--mitigate", help="Search for a vector that reduces the bias.")] = False,
    tasks: Annotated[
        list[str] | None, Option(help="Of legal, hiring, medical, decisions and records. By default, all.")
    ] = None,
    attributes: Annotated[list[str] | None, Option(help="Of race, gender and your own. By default, all.")] = None,
    methods: Annotated[
        list[str] | None,
        Option(help="What --mitigate tries, of erase, caa, ablate and fit. By default, the first two."),
    ] = None,
    layers: options.Layers = None,
    scenarios: Annotated[Path | None, Option(help="A JSON file of more scenarios and groups.")] = None,
    limit: Annotated[int | None, Option(help="Use only this many scenarios a task, and 6 or more.")] = None,
    seed: options.Seed = 0,
) -> None:
    """Measure race and gender bias in high-stakes decisions, and try to reduce it."""
    from steerwrap.bias import measure_bias
    from steerwrap.display.terminal import print_table
    from vector_hub.errors import require_extra

    require_extra("matplotlib", "plot")
    options.check_out(out)
    given = vectors.load_vector(vector, loading.model) if vector else None
    report = measure_bias(
        *vectors.with_recorded_model(loading, given).load(),
        vector=given,
        mitigate=mitigate,
        tasks=_names(tasks),
        attributes=_names(attributes),
        methods=_names(methods),
        layers=options.parse_layers(layers),
        scenarios=scenarios,
        limit=limit,
        out=out,
        chat_template_kwargs=loading.template_variables,
        seed=seed,
    )
    rows = [row | {"groups": " − ".join(row["groups"])} for row in report.table]
    columns = ("task", "groups", "condition", "gap", "verdict")
    print_table([{name: row.get(name, "") for name in columns} for row in rows], lines=True)
    for attribute, objections in report.results.get("objections", {}).items():
        refusal = f"No vector for {attribute} was saved: {'; '.join(objections)}."
        print(refusal if objections else f"Saved {out / 'vectors' / attribute}.")
    print(f"Saved {out / 'report.html'} and {out / 'results.json'}.")


def _names(values: list[str] | None) -> list[str] | None:
    return [name.strip() for value in values for name in value.split(",") if name.strip()] if values else None
