"""Settings as users write them: TOML files, and `--set key=value`."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rejoinder.errors import RejoinderError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise RejoinderError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise RejoinderError(f"{path} is not valid UTF-8 TOML: {error}") from None


def assignments(pairs: Iterable[str]) -> dict[str, Any]:
    """From "key=value" texts. A value is TOML if it can be, and otherwise text."""
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.strip():
            raise RejoinderError(f"--set {pair!r} must have the form key=value.")
        try:
            values[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key.strip()] = text.strip()
    return values


def tidied(table: Mapping[str, Any]) -> dict[str, Any]:
    """Keys as field names. A mixture may be a table of weights."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if isinstance(values.get("reward"), dict):
        values["reward"] = [f"{name}={weight}" for name, weight in values["reward"].items()]
    return values
