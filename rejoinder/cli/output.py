"""Printing results. Users' text is never read as markup or as terminal codes."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from rejoinder.errors import RejoinderError


def is_first() -> bool:
    """Under torchrun, only rank 0 prints and writes."""
    return int(os.environ.get("RANK", 0)) == 0


def say(*lines: str) -> None:
    from rejoinder.runtime.terminal import plain

    if is_first():
        print(plain("\n".join(lines)))


def read_line() -> str | None:
    """What the user types; None at the end."""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
    try:
        return input("you: " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        return None
    except UnicodeDecodeError as error:
        raise RejoinderError(f"The input is not {error.encoding} text.") from None


def note(text: str) -> None:
    from rejoinder.runtime.terminal import plain

    print(plain(text), file=sys.stderr)


def say_json(value: Any) -> None:
    say(json.dumps(value, indent=1))


def quoted(path: str | Path) -> str:
    return shlex.quote(str(path))


@contextmanager
def json_lines_file(
    out: Path | None, overwrite: bool, keys: Sequence[str], *inputs: object
) -> Iterator[TextIO]:
    """Standard output if there is no `out`. Only a file whose lines have all the `keys` can be overwritten,
    and none of the `inputs`, nor any file inside them."""
    from rejoinder.runtime.outputs import new_file, refuse_inside

    def is_ours(text: str) -> bool:
        with suppress(ValueError, AttributeError, RecursionError):
            return json.loads(text.partition("\n")[0]).keys() >= set(keys)
        return False

    if out is not None:
        refuse_inside(out, inputs)
    if out is not None and out.suffix.lower() in (".gz", ".zip", ".csv", ".tsv", ".xlsx", ".safetensors"):
        raise RejoinderError(
            f"{out}: the output is uncompressed JSON Lines; give a name that ends in .jsonl."
        )
    if not is_first():
        with Path(os.devnull).open("w") as nowhere:
            yield nowhere
    elif out is None:
        yield sys.stdout
    else:
        with new_file(out, overwrite, is_ours) as handle:
            yield handle


def corpora_of(model: Path, corpus: str | None) -> list[str | None]:
    """The corpus given, and the one that the model records: no output may replace either."""
    from rejoinder.storage.model import hf_name, read_card
    from rejoinder.storage.provenance import corpus_path

    return [corpus_path(corpus), hf_name(model) or corpus_path(read_card(model).corpus.name)]


def write_records(records: Iterable[dict[str, Any]], handle: TextIO) -> int:
    count = 0
    for record in records:
        # A terminal gets ASCII, in which no control character survives; a lone surrogate stays an escape.
        line = json.dumps(record, ensure_ascii=handle is sys.stdout)
        handle.write(line.encode(errors="backslashreplace").decode() + "\n")
        count += 1
    return count
