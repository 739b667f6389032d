"""Tensors on disk: safetensors with JSON inside, so that loading never runs code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from rejoinder.errors import RejoinderError
from rejoinder.runtime.files import write_together


def tensor_bytes(tensors: Mapping[str, Tensor], notes: Any = None) -> bytes:
    # Clones, because safetensors refuses tensors that share memory, as cuDNN's packed weights do.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return save(copies, metadata={"notes": json.dumps(notes)})


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    write_together({path: tensor_bytes(tensors, notes)})


def is_whole(path: Path) -> bool:
    """Whether the file is there, and as long as its header says."""
    try:
        with safe_open(path, "pt"):
            return True
    except (SafetensorError, OSError):
        return False


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors and the notes."""
    if not path.is_file():
        raise RejoinderError(f"{path} is missing.")
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            notes = json.loads((file.metadata() or {}).get("notes", "null"))
            return {name: file.get_tensor(name) for name in names}, notes
    except (SafetensorError, ValueError) as error:
        raise RejoinderError(f"{path} is damaged or truncated: {error}.") from None
