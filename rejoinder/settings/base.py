"""What all settings share: ranges, and checking against them."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from annotated_types import Ge, Gt, Le, Lt

from rejoinder.errors import RejoinderError, unknown

Count = Annotated[int, Ge(1), Le(10**9)]
Whole = Annotated[int, Ge(0), Le(10**9)]
Positive = Annotated[float, Gt(0), Le(10**9)]
Weight = Annotated[float, Ge(0), Le(10**9)]
Share = Annotated[float, Ge(0), Le(1)]
Rate = Annotated[float, Ge(0), Lt(1)]
Seed = Annotated[int, Ge(0), Lt(2**63)]
Precision = Literal["auto", "float32", "bfloat16"]
TableFormat = Literal["csv", "markdown", "latex"]


class Settings:
    """A base for frozen dataclasses whose values come from users."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}

    @classmethod
    def of(cls, values: Mapping[str, Any], place: str = "") -> Self:
        """Checked settings. `place` is put before a field's name in errors."""
        return checked(cls, values, place)

    def changed(self, **changes: Any) -> Self:
        """A checked copy, with those of `changes` that are not None."""
        return self.of(asdict(self) | {key: value for key, value in changes.items() if value is not None})

    def record(self) -> dict[str, Any]:
        """All that decides a job's result, as JSON."""
        values = {
            key: list(value) if isinstance(value, tuple) else value for key, value in vars(self).items()
        }
        return {key: value for key, value in values.items() if key != "micro_batches"}

    def conflict(self) -> str | None:
        """Why these values make no sense together, if they do not."""
        return None

    def idle(self, **facts: bool) -> dict[str, str]:
        """The options that would do nothing beside these values, each with what it needs."""
        return {}

    def refuse_idle(self, named: Iterable[str] = (), **facts: bool) -> None:
        """Raises if an idle option is away from its default, or among those that the user `named`."""
        given = {*named, *non_defaults(self)}
        for name, need in self.idle(**facts).items():
            if name in given:
                raise RejoinderError(f"--{name.replace('_', '-')} would do nothing: it needs {need}.")

    def warn_idle(self, **facts: bool) -> None:
        """For options that only size a job, which one file of settings may well hold for several."""
        for name, need in self.idle(**facts).items():
            if name in non_defaults(self):
                logging.getLogger("rejoinder").warning(
                    "--%s does nothing here: it needs %s.", name.replace("_", "-"), need
                )

    def without_idle(self, **facts: bool) -> Self:
        defaults = {field.name: field.default for field in fields(self)}
        return replace(self, **{name: defaults[name] for name in self.idle(**facts)})


def non_defaults(settings: Any) -> dict[str, Any]:
    values = {field: getattr(settings, field.name) for field in fields(settings)}
    return {field.name: value for field, value in values.items() if value != field.default}


def needing(need: str, met: object, *options: str) -> dict[str, str]:
    return {} if met else dict.fromkeys(options, need)


@dataclass(frozen=True)
class Seeded(Settings):
    """For commands whose only setting is a seed."""

    seed: Seed = 0


def checked(kind: Any, values: Mapping[str, Any], place: str = "") -> Any:
    """An instance of the dataclass `kind`, or an error that names the setting at fault."""
    from pydantic import ValidationError  # a tenth of a second that --help does not need

    names = [field.name for field in fields(kind)]
    values = {key.replace("-", "_"): value for key, value in values.items()}
    for field in fields(kind):
        if isinstance(field.default, tuple) and isinstance(given := values.get(field.name, ()), str | None):
            values[field.name] = [] if given is None else [given]
    for key in values:
        if key not in names:
            raise unknown("setting", place + key, [place + name for name in names])
    try:
        settings = _adapter(kind).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        name = place + str(fault["loc"][0])
        shown = "" if fault["type"] == "missing" else f" = {fault['input']!r}"
        raise RejoinderError(f"Setting {name}{shown}: {fault['msg']}.") from None
    if isinstance(settings, Settings) and (conflict := settings.conflict()):
        raise RejoinderError(f"{place.rstrip('.')}: {conflict}" if place else conflict)
    return settings


@cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
