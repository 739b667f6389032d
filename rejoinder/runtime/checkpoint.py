"""A job's whole state in one file, replaced atomically. Nested dicts, lists and tensors; no pickle."""

from pathlib import Path
from typing import Any

from torch import Tensor

from rejoinder.runtime.tensors import load_tensors, save_tensors


def save_checkpoint(path: Path, state: Any) -> None:
    tensors: dict[str, Tensor] = {}

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value
            return {"tensor": name}
        if isinstance(value, dict):
            # As pairs, because optimisers use integer keys and JSON would turn them into text.
            return {"dict": [[key, outline(item)] for key, item in value.items()]}
        return [outline(item) for item in value] if isinstance(value, list | tuple) else value

    notes = outline(state)
    save_tensors(path, tensors, notes)


def load_checkpoint(path: Path) -> Any:
    tensors, notes = load_tensors(path)

    def fill(value: Any) -> Any:
        if isinstance(value, dict):
            if "tensor" in value:
                return tensors[value["tensor"]].clone()
            return {key: fill(item) for key, item in value["dict"]}
        return [fill(item) for item in value] if isinstance(value, list) else value

    return fill(notes)
