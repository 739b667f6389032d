"""The human evaluation of Kawano et al. (2019): a blind sheet goes out, and Tables 4 and 5 come back."""

import csv
import io
import json
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from rejoinder.corpora.files import File
from rejoinder.corpora.readers.sheets import sheets as tables_in
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError, unknown
from rejoinder.metrics.control import confusion, control_report
from rejoinder.runtime.files import digest, read_json
from rejoinder.runtime.outputs import new_file
from rejoinder.settings.corpus import CorpusSettings

_SCORES = ("2", "1", "0")
_UNUSABLE, _GENERIC = "0", "1"
_ID, _NATURALNESS, _ACT = "item", "naturalness", "act"
# Where Excel expects semicolons, it starts a new cell at each one, even inside our quotes.
_BEFORE_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@－＝＋＠])')
_KEY = re.compile(r'{\s*"items": {\s*"r\d+-\w{6}": ')

_Answers = dict[str, str]
"""One rater's column, by item id."""


@dataclass(frozen=True)
class Item:
    model: str
    context: tuple[str, ...]
    label: str
    """The label that the model was asked for."""
    reply: str


class _Key(BaseModel):
    items: dict[str, Item]

    @property
    def labels(self) -> list[str]:
        return sorted({item.label for item in self.items.values()})


def export_sheet(
    items: Sequence[Item], sheet: Path, key: Path, seed: int = 0, overwrite: bool = False
) -> None:
    """Write a shuffled CSV for raters, and the JSON key, which alone names models and requested labels."""
    if not items:
        raise RejoinderError(f"There are no replies to write to {sheet}.")
    if sheet.resolve() == key.resolve():
        raise RejoinderError(f"The sheet and its key cannot both be {sheet}.")
    shuffled = random.Random(seed).sample(items, len(items))
    # The stamp keeps a sheet from being scored with the key of another export.
    stamp = digest([asdict(item) for item in shuffled])[:6]
    solution = _Key(items={f"r{number:04}-{stamp}": item for number, item in enumerate(shuffled, start=1)})
    naturalness = f"{_NATURALNESS} (2 = natural and informative / 1 = usable but generic / 0 = unusable)"
    with (
        new_file(sheet, overwrite, _is_blank_sheet) as sheet_file,
        new_file(key, overwrite, _KEY.match) as key_file,
    ):
        sheet_file.write("\ufeff")  # Excel reads UTF-8 only after a byte-order mark.
        writer = csv.writer(sheet_file)
        writer.writerow(
            [_ID, "context", "reply", naturalness, inert(f"{_ACT} ({' / '.join(solution.labels)})")]
        )
        for name, item in solution.items.items():
            context = "\n".join(f"{'AB'[n % 2]}: {inert(turn)}" for n, turn in enumerate(item.context))
            writer.writerow([name, context, inert(item.reply), "", ""])
        json.dump(solution.model_dump(), key_file, indent=1, ensure_ascii=False)


def _is_blank_sheet(text: str) -> bool:
    """One that somebody has filled in holds their work, and is never replaced."""
    if not text.startswith(f"\ufeff{_ID},context,reply,{_NATURALNESS} ("):
        return False
    return not any(any(row[3:]) for row in list(csv.reader(io.StringIO(text)))[1:])


def inert(text: str) -> str:
    """One line of text that a spreadsheet will not run."""
    return _BEFORE_FORMULA.sub("'", " ".join(text.split()))


def score_sheets(sheets: Sequence[Path], key: Path) -> dict[str, Any]:
    """JSON-ready figures by model, from one sheet per rater. A rater fills a column wholly or not at all.

    "naturalness" (Table 4) is the share of replies with each score: the majority's, or 1 without a majority.
    "control" (Table 5) is a `control_report` of the commonest perceived act, the earlier sheet winning a
    tie. The paper's table leaves out "contradicted" replies without defining them, so "control_usable"
    repeats it without the replies voted 0. A figure is None where nobody filled the column that it needs.
    """
    try:
        solution = _Key.model_validate(read_json(key))
    except (ValidationError, OSError) as error:
        raise RejoinderError(f"{key} is not the key that was exported with a rating sheet.") from error
    if not sheets:
        raise RejoinderError("There are no filled sheets to score.")
    for path, count in Counter(sheet.resolve() for sheet in sheets).items():
        if count > 1:
            raise RejoinderError(f"{path} is given {count} times; give one sheet per rater.")
    filled = [_read_sheet(sheet, solution) for sheet in sheets]
    scorers, labellers = (
        [rater[column] for rater in filled if rater[column]] for column in (_NATURALNESS, _ACT)
    )
    scores = {name: _voted_score([rater[name] for rater in scorers]) for name in solution.items if scorers}
    acts = {name: _commonest([rater[name] for rater in labellers]) for name in solution.items if labellers}
    models = sorted({item.model for item in solution.items.values()})
    return {
        "raters": {"naturalness": len(scorers), "act": len(labellers)},
        "models": {model: _figures(model, solution, scores, acts) for model in models},
    }


def _commonest(votes: list[str]) -> str:
    return max(votes, key=votes.count)


def _voted_score(votes: list[str]) -> str:
    score = _commonest(votes)
    return score if 2 * votes.count(score) > len(votes) else _GENERIC


def _figures(model: str, solution: _Key, scores: _Answers, acts: _Answers) -> dict[str, Any]:
    labels = solution.labels

    def control(names: list[str]) -> dict[str, Any]:
        asked = np.array([labels.index(solution.items[name].label) for name in names])
        perceived = np.array([labels.index(acts[name]) for name in names])
        return control_report(confusion(asked, perceived, len(labels)), labels)

    names = [name for name, item in solution.items.items() if item.model == model]
    given = [scores.get(name) for name in names]
    usable = [name for name in names if scores.get(name) != _UNUSABLE]
    return {
        "replies": len(names),
        "naturalness": {score: given.count(score) / len(names) for score in _SCORES} if scores else None,
        "control": control(names) if acts else None,
        "control_usable": control(usable) if acts and scores else None,
    }


def _read_sheet(sheet: Path, solution: _Key) -> dict[str, _Answers]:
    """The naturalness and act columns, of which one may be empty."""
    rows: dict[str, tuple[str, dict[str, str]]] = {}
    for place, cells in _named_rows(sheet):
        name = cells.get(_ID, "").lower()
        if name not in solution.items:
            raise RejoinderError(f"{place}: item {name!r} is not in the key. Is the key of another export?")
        if name in rows:
            raise RejoinderError(f"{place}: item {name} was already rated at {rows[name][0]}.")
        rows[name] = place, cells
    if missing := [name for name in solution.items if name not in rows]:
        raise RejoinderError(f"{sheet}: lacks the rows of {len(missing)} items, starting with {missing[0]}.")
    answers: dict[str, _Answers] = {_NATURALNESS: {}, _ACT: {}}
    for column, choices in ((_NATURALNESS, _SCORES), (_ACT, solution.labels)):
        if any(cells.get(column) for _, cells in rows.values()):
            for name, (place, cells) in rows.items():
                answers[column][name] = _choice(
                    cells.get(column, ""), column, choices, f"{place}, item {name}"
                )
    if not any(answers.values()):
        raise RejoinderError(f"{sheet}: neither the {_NATURALNESS} nor the {_ACT} column is filled in.")
    return answers


def _named_rows(sheet: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """The place and cells of each row below the header. A column is known by its heading's first word."""
    # The corpus reader finds the header and the delimiter by looking for its text column.
    for table in tables_in(File.at(sheet), CorpusSettings(text_column=_ID), Report()):
        headings = [re.split(r"[ (]", cell.lower())[0] for cell in table.header[1]]
        for number, cells in table.rows:
            yield f"{table.place} {number}", dict(zip(headings, cells, strict=False))


def _choice(cell: str, column: str, choices: Sequence[str], place: str) -> str:
    if not cell:
        raise RejoinderError(f"{place}: {column} is empty, though other rows have it.")
    # The paper writes "+2", and spreadsheets may write "2.0" or "2,00".
    number = re.fullmatch(r"\+?([0-9]+)(?:[.,]0+)?", cell)
    spellings = [cell, number[1] if number else cell]
    matches = [choice for choice in choices if choice in spellings]
    matches += [choice for choice in choices if choice.casefold() == cell.casefold()]
    if not matches:
        raise RejoinderError(f"{place}: {unknown(column, cell, choices)}")
    return matches[0]
