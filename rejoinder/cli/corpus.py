"""`corpus inspect`, `corpus convert` and `corpus label`."""

from collections.abc import Callable, Iterator
from json import dumps
from pathlib import Path
from typing import Annotated, Any, TextIO

import tyro

from rejoinder.cli.options import READING, Device, Reading
from rejoinder.cli.output import corpora_of, json_lines_file

_LABELS_SHOWN = 50
_TEXT_SHOWN = 160


def inspect(
    corpus: tyro.conf.Positional[str],
    reading: Reading = READING,
    json: bool = False,
) -> None:
    """Show what a corpus holds, and everything that was skipped or cut while reading it.

    Args:
        corpus: starter, dailydialog, hf:NAME, or a file, folder or archive.
        json: Print one JSON object, for programs.
    """
    from rejoinder.corpora.inspection import describe
    from rejoinder.corpora.loading import load_corpus
    from rejoinder.runtime.terminal import plain

    facts = describe(load_corpus(corpus, reading), reading.label)
    if json:
        print(dumps(facts, indent=1))
        return
    sections = (_counts, _labels, _leaks, _notes, _samples)
    print(plain("\n\n".join(text for section in sections if (text := "\n".join(section(facts))))))


def convert(
    corpus: tyro.conf.Positional[str],
    out: Path,
    reading: Reading = READING,
    overwrite: bool = False,
) -> None:
    """Write a corpus as a dialogue file of cleaned text, with its splits, labels and briefs.

    Args:
        corpus: starter, dailydialog, hf:NAME, or a file, folder or archive.
        out: The JSON Lines file to write.
        overwrite: Replace the file if it exists.
    """
    from rejoinder.corpora.loading import load_corpus
    from rejoinder.corpora.writing import write_corpus

    _write(out, overwrite, [corpus], lambda handle: write_corpus(load_corpus(corpus, reading), handle))


def label(
    corpus: tyro.conf.Positional[str],
    model: Annotated[Path, tyro.conf.arg(name="with")],
    out: Path,
    model_corpus: Annotated[str | None, tyro.conf.arg(name="corpus")] = None,
    reading: Reading = READING,
    device: Device = "auto",
    overwrite: bool = False,
) -> None:
    """Write a corpus as a dialogue file, with acts from a model's classifier, marked as model-labelled.

    Args:
        corpus: starter, dailydialog, or a file, folder or archive.
        model: A model that was trained on a labelled corpus.
        model_corpus: Where that corpus is, if it has moved.
        out: The JSON Lines file to write.
        overwrite: Replace the file if it exists.
    """
    from rejoinder.corpora.loading import load_corpus
    from rejoinder.jobs.label import label_corpus
    from rejoinder.storage.model import load_model
    from rejoinder.storage.provenance import ModelCorpus

    source, inputs = (
        ModelCorpus(load_model(model, device), model_corpus),
        [corpus, *corpora_of(model, model_corpus)],
    )
    _write(out, overwrite, inputs, lambda handle: label_corpus(load_corpus(corpus, reading), source, handle))


def _write(out: Path, overwrite: bool, inputs: list[str | None], write: Callable[[TextIO], int]) -> None:
    from rejoinder.runtime.terminal import log

    with json_lines_file(out, overwrite, ("id", "split", "turns"), *inputs) as handle:
        count = write(handle)
    log.info("Wrote %s dialogues to %s", f"{count:,}", out)


def _counts(facts: dict[str, Any]) -> Iterator[str]:
    yield facts["name"] + (" (synthetic and model-written)" if facts["name"] == "starter" else "")
    if facts["formats"]:
        yield "Files: " + ", ".join(f"{count:,} {name}" for name, count in facts["formats"].items())
    yield "Read: " + ", ".join(f"{count:,} {unit}" for unit, count in facts["read"].items())
    yield f"Splits: {facts['splitting']}\n"
    units = ("dialogues", "utterances", "tokens")
    yield " " * 12 + "".join(f"{unit:>13}" for unit in units)
    for name, counts in [*facts["splits"].items(), ("kept", facts)]:
        yield f"  {name:<10}" + "".join(f"{counts[unit]:>13,}" for unit in units)
    yield ""
    for title, key in (("Tokens an utterance", "utterance_tokens"), ("Turns a dialogue", "dialogue_turns")):
        yield "{}: mean {mean:g}, median {median:g}, 95% within {p95:g}, longest {max:,}".format(
            title, **facts[key]
        )
    yield f"Distinct tokens: {facts['distinct_tokens']:,}"


def _labels(facts: dict[str, Any]) -> Iterator[str]:
    if not facts["label_sets"]:
        yield "No labels."
    for key, counts in facts["label_sets"].items():
        yield f"Labels: {key}" + (" (model-labelled)" if key in facts["model_labelled"] else "")
        rows = sorted(counts.items(), key=lambda row: -row[1])
        if rest := rows[_LABELS_SHOWN:]:
            rows[_LABELS_SHOWN:] = [(f"({len(rest):,} others)", sum(count for _, count in rest))]
        if missing := facts["utterances"] - sum(counts.values()):
            rows.append(("(no label)", missing))
        for name, count in rows:
            yield f"  {count:>9,}  {count / facts['utterances']:>6.1%}  {_short(name)}"


def _leaks(facts: dict[str, Any]) -> Iterator[str]:
    if facts["unknown_word_rate"] is not None:
        yield f"Unknown words: {facts['unknown_word_rate']:.2%} of held-out tokens never occur in train"
    if facts["test_overlap"]["dialogues"]:
        yield (
            "Test also in train, ignoring case and punctuation: {dialogues_in_train:,} of {dialogues:,} "
            "dialogues, {pairs_in_train:,} of {pairs:,} adjacent pairs"
        ).format(**facts["test_overlap"])
    yield "Commonest replies:"
    for reply, count in facts["common_replies"].items():
        yield f"  {count:>9,}  {_short(reply)}"


def _notes(facts: dict[str, Any]) -> Iterator[str]:
    yield "Skipped or changed:" if facts["notes"] else "Nothing was skipped or changed."
    for note in facts["notes"]:
        examples = f" (such as {'; '.join(map(_short, note['examples']))})" if note["examples"] else ""
        unit = note["unit"].removesuffix("s") if note["count"] == 1 else note["unit"]
        yield f"  {note['action']} {note['count']:,} {unit}: {note['reason']}{examples}"


def _samples(facts: dict[str, Any]) -> Iterator[str]:
    for sample in facts["samples"]:
        yield f"Dialogue {_short(sample['id'])}"
        for speaker, brief in sample.get("briefs", {}).items():
            yield f"  (brief of {_short(speaker)}: {_short(brief)})"
        for turn in sample["turns"]:
            label = f" [{_short(turn[facts['label']])}]" if facts["label"] in turn else ""
            label += " (context only)" if "weight" in turn else ""
            yield f"  {_short(turn['speaker'])}{label}: {_short(turn['text'])}"


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _TEXT_SHOWN else f"{line[:_TEXT_SHOWN]}..."
