"""The roles of a chat: who speaks, what is a brief, and what is only a tool's traffic."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from rejoinder.corpora.dialogue import Turn
from rejoinder.corpora.readers.fields import plain
from rejoinder.corpora.report import Report

_TOOL = "(?:tool|function|plugin|api|search|execution|retrieval)s?"
_ROLES = re.compile(
    r"(?P<user>user|human|prompter)"
    r"|(?P<assistant>assistant|(?:chat)?(?:gpt|bot)|model|ai)"
    r"|(?P<system>system|developer)"
    rf"|(?P<call>{_TOOL}(?:calls?|use))"
    rf"|(?P<tool>{_TOOL}(?:call)?(?:response|result|output|return)?s?"
    r"|i?python|observation|environment|browser|retriever|(?:code)?interpreter)"
)
_TOOL_WORD = re.compile(
    rf"(?<![a-z])(?:{_TOOL}|results?|output|response|db|database)(?![a-z])", re.IGNORECASE
)
_DATA = re.compile(r'\s*(?:\[\s*)?\{\s*["\']')


class Message(NamedTuple):
    role: str
    """As `role_of` gives it."""
    turn: Turn


@lru_cache(maxsize=1 << 12)
def role_of(name: str | None) -> str:
    """One of "user", "assistant", "system", "call" and "tool"; "" for any other speaker."""
    match = _ROLES.fullmatch(plain(name or ""))
    return (match and match.lastgroup) or ""


def conversation(
    messages: Sequence[Message], is_chat: bool, brief: str, place: str, report: Report
) -> tuple[tuple[Turn, ...], dict[str, str]]:
    """What was said, and the brief of whoever answers: `brief`, then the system messages.

    Names are taken as roles in a chat log, and wherever there is an assistant. Elsewhere "System" or
    "Developer" is just somebody who speaks.
    """
    roles = [role for role, _ in messages]
    if not brief and (not any(roles) or {*roles} <= {"user", "assistant"}):
        return tuple([turn for _, turn in messages]), {}
    briefs, spoken = [brief], list(messages)
    if is_chat or "assistant" in roles:
        others = {turn.speaker for role, turn in messages if role != "system"}
        # In task-oriented corpora, "system" is the side that answers the user.
        answers = "assistant" not in roles and len(others) == 1 and "system" in roles[1:]
        spoken, previous = [], ""
        for message in messages:
            role, turn = message
            if not role and turn.speaker and "assistant" in roles:
                is_output = previous == "call" or _TOOL_WORD.search(turn.speaker) or _DATA.match(turn.text)
                role = "tool" if is_output else role
            if role in ("call", "tool"):
                report.count("utterances")
                report.skip("utterances", "a tool call or its output", place)
            elif role == "system" and not answers:
                briefs.append(turn.text.strip())
            else:
                spoken.append(message)
            previous = role
    turns = tuple(turn for _, turn in spoken)
    if not (turns and any(briefs)):
        return turns, {}
    names = [turn.speaker or "AB"[index % 2] for index, turn in enumerate(turns)]
    answerers = [name for name, (role, _) in zip(names, spoken, strict=True) if role == "assistant"]
    answerers = answerers or [name for name in names if name != names[0]][:1]
    return turns, dict.fromkeys(answerers, "\n".join(filter(None, briefs)))
