"""Options that several commands share."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from rejoinder.settings.base import Settings
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.overrides import assignments, read_toml, tidied

S = TypeVar("S", bound=Settings)
T = TypeVar("T")

Flat = Annotated[T, tyro.conf.arg(name=""), tyro.conf.UseAppendAction]
"""A dataclass whose fields are options of the command itself."""
Repeated = Annotated[tuple[str, ...], tyro.conf.UseAppendAction]

READING = CorpusSettings()
Reading = Flat[CorpusSettings]
Device = Annotated[str, tyro.conf.arg(help="auto, cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, tyro.conf.arg(help="Replace an existing result.")]
Json = Annotated[bool, tyro.conf.arg(help="Print one JSON object, for programs.")]
OtherCorpus = Annotated[str | None, tyro.conf.arg(help="By default, the corpus recorded in the model.")]
ModelPath = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="MODEL", help="A model's directory.")]
Sets = Annotated[
    Repeated, tyro.conf.arg(name="set", metavar="KEY=VALUE", help="Any setting; repeat it for more.")
]
Config = Annotated[Path | None, tyro.conf.arg(help="A TOML file of settings; options override it.")]
Rewards = Annotated[
    Repeated,
    tyro.conf.arg(metavar="NAME=WEIGHT", help="A term of the mixture, as in `train`; repeat it for more."),
]


def merged(settings: S, config: Path | None, sets: tuple[str, ...], arguments: list[str]) -> S:
    """Checked settings from the TOML file, then the options among `arguments`, then --set."""
    values: dict[str, Any] = asdict(settings)
    if config is not None:
        typed = {
            word.partition("=")[0].removeprefix("--").removeprefix("no-").replace("-", "_")
            for word in arguments
        }
        given = {field.name: values[field.name] for field in fields(settings) if field.name in typed}
        changed = {
            field.name: values[field.name]
            for field in fields(settings)
            if values[field.name] != field.default
        }
        values |= tidied(read_toml(config)) | given | changed
    return settings.of(values | tidied(assignments(sets)))
