"""`export`."""

from pathlib import Path

from rejoinder.cli.options import ModelPath, Overwrite
from rejoinder.cli.output import say


def export(model: ModelPath, out: Path, adapter: bool = False, overwrite: Overwrite = False) -> None:
    """Write a model that was made from hf:NAME as a folder that transformers loads without rejoinder.

    Args:
        out: The folder. Its README.md shows how to use it.
        adapter: Write only the LoRA adapter, for PEFT, and not the whole model.
    """
    from rejoinder.jobs.export import export

    export(model, out, adapter=adapter, overwrite=overwrite)
    say(f"Wrote {out}. {out / 'README.md'} shows how to load it.")
