"""What all settings share: ranges, and checking against them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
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

    def conflict(self) -> str | None:
        """Why these values make no sense together, if they do not."""
        return None


@dataclass(frozen=True)
class Seeded(Settings):
    """For commands whose only setting is a seed."""

    seed: Seed = 0


def checked(kind: Any, values: Mapping[str, Any], place: str = "") -> Any:
    """An instance of the dataclass `kind`, or an error that names the setting at fault."""
    from pydantic import TypeAdapter, ValidationError  # a tenth of a second that --help does not need

    names = [field.name for field in fields(kind)]
    values = {key.replace("-", "_"): value for key, value in values.items()}
    for key in values:
        if key not in names:
            raise unknown("setting", place + key, [place + name for name in names])
    try:
        settings = TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        name = place + str(fault["loc"][0])
        given = "" if fault["type"] == "missing" else f" = {fault['input']!r}"
        raise RejoinderError(f"Setting {name}{given}: {fault['msg']}.") from None
    if isinstance(settings, Settings) and (conflict := settings.conflict()):
        raise RejoinderError(f"{place.rstrip('.')}: {conflict}" if place else conflict)
    return settings
