"""`ergode models`."""

import inspect
import shlex
from pathlib import Path
from typing import Any

import click

import ergode
from ergode.cli import common, printing


@click.command()
@click.argument("name", required=False)
@common.settings
@click.option("--out", type=Path, help="Write the file here; it must be new.")
@common.as_json
def models(name: str | None, settings: common.Many, out: Path | None, as_json: bool) -> None:
    """List the catalogue, or write its model NAME as a starter file."""
    from ergode.errors import choices
    from ergode.files.atomic import replacing

    known = {each: _summary(build) for each, build in sorted(ergode.models.CATALOGUE.items())}
    if name is None:
        if out or settings:
            raise ValueError("Name a model, as in: ergode models sir --out sir.toml")
        if as_json:
            return printing.print_json(known)
        return printing.print_table(
            "For a starter file: ergode models NAME --out FILE.toml", ["name", "model"], known.items()
        )
    if (name := name.lower().replace("-", "_")) not in known:
        raise ValueError(f"The catalogue has no model {name!r}. {choices(name, known)}")
    written = ergode.model_text(_built(name, common.numbers(settings, "--set")), known[name])
    if out is not None:
        if out.exists():
            raise ValueError(f"{out} exists, and may have been edited. Delete it, or choose another name.")
        with replacing(out) as temporary:
            temporary.write_text(written, encoding="utf-8")
    if as_json:
        return printing.print_json({"name": name, "text": written})
    return print(
        written.rstrip()
        if out is None
        else printing.printable(f"Wrote {out}. Next: ergode simulate {shlex.quote(str(out))} --to 10")
    )


def _summary(build: Any) -> str:
    return " ".join((inspect.getdoc(build) or "").partition("\n\n")[0].replace("`", "").split())


def _built(name: str, values: dict[str, Any]) -> Any:
    """A value goes to the function if it takes that name, such as `dim`, and otherwise to the model."""
    build = ergode.models.CATALOGUE[name]
    parameters = inspect.signature(build).parameters
    for each in parameters.values():
        if each.default is each.empty and each.name not in values:
            raise ValueError(f"The model {name!r} needs --set {each.name}=VALUE.")
    model = build(**{key: value for key, value in values.items() if key in parameters})
    rest = {key: value for key, value in values.items() if key not in parameters}
    return model.with_params(**rest) if rest else model
