"""The lines that `generate` and `score` read: {"context": [...], "act": ..., "reply": ...}."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rejoinder.agents.partners import label_index
from rejoinder.corpora.files import read_json_lines
from rejoinder.errors import RejoinderError
from rejoinder.storage.model import Model

BATCH, BATCH_CHARACTERS = 1024, 1_000_000
TURN_CHARACTERS = 40
"""What a turn counts for at least, since short ones are padded."""

Lines = str | Path | Iterable[Any]


class Request(NamedTuple):
    record: dict[str, Any]
    history: list[str]
    act: str | None


def read_requests(
    lines: Lines, model: Model, with_reply: bool = False, copies: int = 1
) -> Iterator[list[Request]]:
    """In batches, from a JSON Lines file or from records. `with_reply` also takes whole dialogues, and turns
    each into one request a reply. Batches are smaller if each request will be used in several `copies`."""
    from_file = isinstance(lines, str | Path)
    numbered = (
        read_json_lines(Path(lines).expanduser())
        if isinstance(lines, str | Path)
        else enumerate([lines] if isinstance(lines, dict) else lines, 1)
    )

    def requests() -> Iterator[Request]:
        for number, record in numbered:
            try:
                for one in _unrolled(record) if with_reply else [record]:
                    yield _request(one, model, with_reply)
            except RejoinderError as error:
                raise RejoinderError(
                    f"{f'{lines}, line' if from_file else 'Record'} {number}: {error}"
                ) from None

    batch, size = [], 0
    for request in requests():
        batch.append(request)
        size += sum(
            TURN_CHARACTERS + len(turn) for turn in (*request.history, str(request.record.get("reply")))
        )
        if len(batch) * copies >= BATCH or size * copies > BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _unrolled(record: Any) -> list[Any]:
    if not isinstance(record, dict) or "context" in record or not isinstance(record.get("turns"), list):
        return [record]
    turns = [turn if isinstance(turn, dict) else {"text": turn} for turn in record["turns"]]
    kept = {"id": record["id"]} if "id" in record else {}
    return [
        kept
        | {key: value for key, value in turn.items() if key not in ("text", "reward", "terms")}
        | {
            "context": [earlier.get("text") for earlier in turns[max(0, index - 64) : index]],
            "reply": turn.get("text"),
        }
        for index, turn in enumerate(turns)
        if index
    ]


def _request(record: Any, model: Model, with_reply: bool) -> Request:
    if not isinstance(record, dict):
        raise RejoinderError('expected an object such as {"context": ["Any plans?"]}.')
    fields = {str(key).casefold(): value for key, value in record.items()}
    history = [fields["context"]] if isinstance(fields.get("context"), str) else fields.get("context")
    if not isinstance(history, list) or not all(isinstance(turn, str) for turn in history):
        raise RejoinderError('"context" must be a list of the turns so far, as text.')
    if with_reply and not isinstance(fields.get("reply"), str):
        raise RejoinderError('"reply" must be text.')
    names = [(model.card.label_set or "act").casefold(), "label", *(() if with_reply else ("act",))]
    act = next((str(fields[name]) for name in names if fields.get(name) not in (None, "")), None)
    if with_reply and not model.labels:
        act = None
    if act is not None:
        label_index(act, model.labels)
    return Request(record | ({"reply": fields["reply"]} if with_reply else {}), history, act)
