"""What transcripts share: the marks that say who speaks, and one recording as one dialogue."""

import re
from collections.abc import Sequence

import regex

from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.report import Report

NAMED = regex.compile(r"(#?\p{L}[\p{L}\d._#-]{0,19}(?: [\p{Lu}\d][\p{L}\d]{0,19})?) ?:\s+(.*)")
_ROLE = "human|user|assistant|system|bot|ai|gpt|chatgpt|tool|function response|observation"
ROLE_MARK = re.compile(
    rf"(?:^[ \t]*(?:\*\*)?|### ?|<)({_ROLE})(?:>|\*\*)? ?[:：](?:\*\*)?"
    r"|^### ?(instruction|input|response):"
    rf"|<\|im_start\|>(\w+)|<\|({_ROLE}|prompter)\|>|<\|start_header_id\|>(\w+)<\|end_header_id\|>"
    r"|<start_of_turn>(\w+)|\[(/?INST)\]|<<(/?SYS)>>",
    re.IGNORECASE | re.MULTILINE,
)
_ROLES = {
    **dict.fromkeys(["instruction", "input", "inst", "/sys"], "user"),
    **dict.fromkeys(["response", "/inst"], "assistant"),
    "sys": "system",
}
_START = re.compile(r"\s*(?:<s>|<bos>|<\|begin_of_text\|>)?\s*")


def marked_turns(text: str) -> list[tuple[str, str]]:
    """The speakers and texts of a string that opens with `Human:` or a chat template's mark; else none."""
    mark = ROLE_MARK.search(text) if ":" in text or "：" in text or "<" in text or "[" in text else None
    if mark is None:
        return []
    marks = list(ROLE_MARK.finditer(text))
    names = [_ROLES.get(name.lower(), name) for mark in marks for name in mark.groups() if name]
    turns = []
    if not _START.fullmatch(text, 0, mark.start()):
        if not (mark[0] == "### Instruction:" and len(marks) > 1):
            return []
        # Alpaca's template opens with a sentence that describes the task.
        turns.append(("system", text[: mark.start()].strip()))
    elif len(marks) == 1 and names[0].lower() not in ("human", "user", "assistant"):
        return []
    spellings: dict[str, str] = {}
    for name, mark, end in zip(names, marks, [*(mark.start() for mark in marks[1:]), None], strict=True):
        said = text[mark.end() : end].strip().removesuffix("<s>").strip().removesuffix("</s>").strip()
        turns.append((spellings.setdefault(name.lower(), name), said))
    return turns


def named_turns(text: str) -> list[tuple[str, str]]:
    """The speakers and texts of lines that open with `Name:`, where the first and most others do."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not (lines and NAMED.fullmatch(lines[0])):
        return []
    turns: list[tuple[str, list[str]]] = []
    for line in lines:
        if match := NAMED.fullmatch(line):
            turns.append((match[1], [match[2]]))
        else:
            turns[-1][1].append(line)
    return [(who, "\n".join(said)) for who, said in turns] if 2 * len(turns) > len(lines) else []


def transcript(file: File, turns: Sequence[Turn], report: Report) -> Dialogue:
    """One recording as one dialogue, less the lines that held only a laugh or a noise and its full stop."""
    spoken = tuple(turn for turn in turns if any(map(str.isalnum, turn.text)))
    report.count("utterances", len(turns) - len(spoken))
    report.skip("utterances", "only noises or transcribers' marks", file.name, len(turns) - len(spoken))
    return Dialogue(spoken, file.path.stem, source=file.name, foldable=True)
