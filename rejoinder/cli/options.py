"""Options that several commands share."""

from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from rejoinder.errors import RejoinderError
from rejoinder.settings.base import Settings, TableFormat, non_defaults
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import Decoding
from rejoinder.settings.overrides import assignments, read_toml, tidied

S = TypeVar("S", bound=Settings)
T = TypeVar("T")

Flat = Annotated[T, tyro.conf.arg(name=""), tyro.conf.UseAppendAction]
"""A dataclass whose fields are options of the command itself."""
Repeated = Annotated[tuple[str, ...], tyro.conf.UseAppendAction]

READING = CorpusSettings()
Reading = Flat[CorpusSettings]
Device = Annotated[str, tyro.conf.arg(help="auto, cpu, cuda, cuda:N or mps.")]
Overwrite = Annotated[bool, tyro.conf.arg(help="Replace an existing result.")]
Json = Annotated[bool, tyro.conf.arg(help="Print one JSON object, for programs.")]
Table = Annotated[TableFormat | None, tyro.conf.arg(help="Print only the figures, as a table of this kind.")]
Seeds = Annotated[tuple[int, ...], tyro.conf.arg(help="Repeat it all with each of these seeds.")]
OtherCorpus = Annotated[str | None, tyro.conf.arg(help="By default, the corpus recorded in the model.")]
ModelPath = Annotated[
    tyro.conf.Positional[Path], tyro.conf.arg(metavar="MODEL", help="A model's directory, or hf:NAME.")
]
Sets = Annotated[
    Repeated, tyro.conf.arg(name="set", metavar="KEY=VALUE", help="Any setting; repeat it for more.")
]
Config = Annotated[Path | None, tyro.conf.arg(help="A TOML file of settings; options override it.")]
Rewards = Annotated[
    Repeated,
    tyro.conf.arg(metavar="NAME=WEIGHT", help="A term of the mixture, as in `train`; repeat it for more."),
]


command_line: ContextVar[tuple[str, ...]] = ContextVar("command_line", default=())


def typed(settings: Any) -> dict[str, Any]:
    """Those of `settings` that the command line gives, even where it gives their defaults."""
    flags = (word.partition("=")[0][2:] for word in command_line.get() if word.startswith("--"))
    names = {flag.removeprefix("no-").replace("-", "_") for flag in flags}
    return {name: value for name, value in asdict(settings).items() if name in names} | non_defaults(settings)


def merged(settings: S, config: Path | None, sets: tuple[str, ...]) -> tuple[S, list[str]]:
    """Checked settings from the TOML file, then the options, then --set; and the names of those last two."""
    named = typed(settings) | tidied(assignments(sets))
    return settings.of((tidied(read_toml(config)) if config else {}) | named), list(named)


def checked(settings: S, **facts: bool) -> S:
    """Refuses a value out of range, and an option that would do nothing."""
    settings.changed().refuse_idle(typed(settings), **facts)
    return settings.changed()


def for_reranking(corpus: str | None, reading: CorpusSettings, decoding: Decoding) -> dict[str, Any]:
    """The reading options of a command that needs a corpus only to train the backward model."""
    if (corpus or typed(reading)) and not decoding.rerank:
        raise RejoinderError("--corpus and its options would do nothing: they need --rerank.")
    return typed(reading)
