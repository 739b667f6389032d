"""A recipe: a TOML file whose tables are the stages of a run, in order.

A stage with a `from` tunes that earlier stage's model; any other pretrains one, afresh or from its `init`.
[evaluate] compares them all, and [size.NAME.STAGE] holds what a stage does differently at one size.
A partner that has an earlier stage's name is that stage's model. A stage's `seed_offset` is added to its
seed, so that it differs from the others under any --seed. `corpus` and [reading] are the command's defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from rejoinder.errors import RejoinderError, unknown
from rejoinder.settings.base import Seeded, checked, non_defaults
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.settings.overrides import read_toml, tidied
from rejoinder.settings.pretrain import SIZES, PretrainSettings
from rejoinder.settings.train import TrainSettings

FOLDER = Path(__file__).parent.parent / "recipes"
RESERVED = ("description", "corpus", "reading", "evaluate", "size", "published")


@dataclass(frozen=True)
class Stage:
    name: str
    settings: PretrainSettings | TrainSettings
    source: str | None = None
    """The earlier stage that it tunes, or the model that its pretraining adapts."""
    named: tuple[str, ...] = ()
    """The settings that the user chose for this run, which are not dropped if they turn out to be idle."""
    seed_offset: int = 0


@dataclass(frozen=True)
class Recipe:
    name: str
    stages: tuple[Stage, ...]
    evaluate: EvaluateSettings
    published: dict[str, dict[str, Any]]
    """By stage, the figures that a paper reports for it."""


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}


def _path(name: str | Path) -> Path:
    path = built_in().get(str(name), Path(name).expanduser())
    if not path.is_file() and path.suffix != ".toml":
        raise unknown("recipe", str(name), built_in())
    return path


def recipe_corpus(name: str | Path | None) -> tuple[str, dict[str, Any]]:
    """The corpus that a recipe takes by default, and its options for reading any."""
    content = {} if name is None else read_toml(_path(name))
    corpus, reading = content.get("corpus", "starter"), content.get("reading", {})
    if not (isinstance(corpus, str) and isinstance(reading, dict)):
        raise RejoinderError(f"{name}: corpus must be a name or a path, and [reading] a table of options.")
    return corpus, non_defaults(checked(CorpusSettings, reading, "reading."))


def load_recipe(name: str | Path, size: str, shared: Mapping[str, Any], changes: Mapping[str, Any]) -> Recipe:
    """`shared` values go to every stage that has such a setting, and `changes` are by "stage.setting"."""
    content = read_toml(path := _path(name))
    sizes = content.get("size", {})
    tables = {key: table for key, table in content.items() if key not in RESERVED}
    tables["evaluate"] = content.get("evaluate", {})
    for key, table in [*tables.items(), ("size", sizes), ("published", content.get("published", {}))]:
        if not isinstance(table, dict):
            raise RejoinderError(
                f"{path}: {key} is outside any stage; put it under a heading such as [tuned]."
            )
    for preset, stages in sizes.items():
        if preset not in SIZES:
            raise unknown(f"size in {path}:", preset, SIZES)
        for stage in stages if isinstance(stages, dict) else [stages]:
            if stage not in tables or not isinstance(stages[stage], dict):
                raise unknown(f"stage in {path}:", str(stage), tables)
    tables = {key: tidied(table) | tidied(sizes.get(size, {}).get(key, {})) for key, table in tables.items()}
    kinds = {key: _kind(key, table) for key, table in tables.items()}
    known = {key: [field.name for field in fields(kind)] for key, kind in kinds.items()}
    known |= {key: [*known[key], "init"] for key in known if kinds[key] is PretrainSettings}
    named = {key: [] if changes or str(name) in built_in() else list(table) for key, table in tables.items()}
    for setting in shared:
        if not any(setting in names for names in known.values()):
            raise unknown("setting", setting, sorted({name for names in known.values() for name in names}))
    for key, table in tables.items():
        if kinds[key] is PretrainSettings:
            table.setdefault("size", size)
        table |= {setting: value for setting, value in shared.items() if setting in known[key]}
    for target, value in changes.items():
        stage, _, setting = target.rpartition(".")
        having = [key for key in tables if setting.replace("-", "_") in known[key] and stage in ("", key)]
        if not having:
            raise unknown("setting", target, [f"{key}.{name}" for key in tables for name in known[key]])
        if len(having) > 1:
            raise RejoinderError(
                f"--set {target} is ambiguous; write {' or '.join(f'{key}.{setting}' for key in having)}."
            )
        tables[having[0]] |= tidied({setting: value})
        named[having[0]].append(setting.replace("-", "_"))
    evaluate, stages = EvaluateSettings.of(tables.pop("evaluate"), "evaluate."), []
    for key, table in tables.items():
        source = table.pop("from", None)
        if source is not None and source not in [stage.name for stage in stages]:
            raise unknown(f"earlier stage in {path} [{key}]:", str(source), [stage.name for stage in stages])
        source = table.pop("init", None) if kinds[key] is PretrainSettings else source
        if not key.replace("-", "").replace("_", "").isalnum() or key == "helpers":
            raise RejoinderError(f"{path}: a stage is named by letters, digits and hyphens, and not {key!r}.")
        offset = Seeded.of({"seed": table.pop("seed_offset", 0)}, f"{key}.seed_offset: ").seed
        settings = kinds[key].of(table, f"{key}.")
        stages.append(
            Stage(key, settings.changed(seed=settings.seed + offset), source, tuple(named[key]), offset)
        )
    if not stages:
        raise RejoinderError(f"{path} has no stages; it needs at least a [pretrained] table.")
    return Recipe(path.stem, tuple(stages), evaluate, content.get("published", {}))


def _kind(name: str, table: Mapping[str, Any]) -> Any:
    return EvaluateSettings if name == "evaluate" else TrainSettings if "from" in table else PretrainSettings
