"""Records of a prompt and its response: plain, conversational, Alpaca's, or with a rejected answer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rejoinder.corpora.dialogue import Dialogue, Turn, split_named
from rejoinder.corpora.readers import fields
from rejoinder.corpora.readers.fields import Columns, Record, first, first_key, scalar
from rejoinder.corpora.readers.messages import message, messages_in, text_of
from rejoinder.corpora.readers.roles import Message, conversation
from rejoinder.corpora.readers.spellings import Spellings
from rejoinder.corpora.report import Report
from rejoinder.settings.corpus import CorpusSettings


def read(
    rows: Sequence[tuple[int, Record]],
    columns: Columns,
    table: str,
    split: str | None,
    settings: CorpusSettings,
    report: Report,
) -> Iterator[Dialogue]:
    spellings = Spellings()
    for index, (number, record) in enumerate(rows, 1):
        place = f"{table} {number}"
        response = first_key(record, columns.text)
        if not response or fields.is_bad(record, settings.label, columns.verdicts):
            reason = "marked as a bad reply" if response else "no text"
            report.skip_row(reason, place)
            continue
        prompt = _prompt(record, columns, place, settings, report)
        reply = messages_in(record, response, place, settings, report)
        # A list of bare texts holds other wordings of one answer.
        messages = answered(prompt, reply if any(turn.speaker for _, turn in reply) else reply[:1])
        if messages and (labels := spellings.labels(record, columns)):
            messages[-1] = Message(messages[-1].role, replace(messages[-1].turn, labels=labels))
        brief = text_of(first(record, fields.BRIEF), place, report)
        turns, briefs = conversation(messages, True, brief, f"dialogue {index}", report)
        if briefs and not turns[-1].speaker:
            briefs = {"AB"[(len(turns) - 1) % 2]: next(iter(briefs.values()))}
        source = scalar(record.get(columns.source)) or scalar(record.get(columns.dialogue))
        given = split_named(record.get(columns.split), place) or split
        yield Dialogue(
            turns, str(index), given, source, foldable=bool(turns and turns[0].speaker), briefs=briefs
        )


def _prompt(
    record: Record, columns: Columns, place: str, settings: CorpusSettings, report: Report
) -> list[Message]:
    """Earlier turns, then an instruction with its input, or a passage with its question, as one turn."""
    if settings.context_column:
        return messages_in(record, columns.context or "", place, settings, report)
    if "instruction" in record:
        keys = ["instruction", first_key(record, ("input", "context", "question", "query"))]
    else:
        other = () if columns.context in ("context", *fields.HISTORY) else (columns.context or "",)
        keys = ["context", first_key(record, (*fields.QUESTION, *other))]
    earlier, scene, asked = (
        messages_in(record, key, place, settings, report)
        for key in (first_key(record, fields.HISTORY), *keys)
    )
    if len(scene) == len(asked) == 1 and isinstance(record[keys[0]], str) and not asked[0].turn.speaker:
        scene, asked = [], [Message("", Turn(f"{scene[0].turn.text}\n{asked[0].turn.text}"))]
    if any(role for role, _ in earlier):
        return earlier + [_as("user", said) for said in scene + asked]
    return earlier + scene + asked


def answered(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """A prompt and its reply as one conversation. The reply may repeat the prompt."""
    asked = [turn.text.strip() for role, turn in prompt if role != "assistant"] if len(reply) > 1 else []
    if asked and any(role != "assistant" and turn.text.strip() == asked[-1] for role, turn in reply[:-1]):
        return [said for said in prompt if said.role == "system" and said not in reply] + reply
    if prompt and prompt[-1].role == "assistant" and not prompt[-1].turn.text:
        prompt = prompt[:-1]  # The "Assistant:" that invites the reply.
    if any(role for role, _ in prompt + reply):
        prompt = [_as("user", prompt[0])] if len(prompt) == 1 else prompt
        name = next((turn.speaker for role, turn in prompt if role == "assistant"), None)
        return prompt + [_as("assistant", said, name) for said in reply]
    return prompt + [Message("", message("assistant", turn).turn) for _, turn in reply]


def _as(role: str, said: Message, speaker: str | None = None) -> Message:
    return (
        said if said.role or said.turn.speaker else message(role, replace(said.turn, speaker=speaker or role))
    )
