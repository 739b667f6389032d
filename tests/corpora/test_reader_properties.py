"""Each parser returns what was written, and answers damaged input with a message, never a crash."""

import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rejoinder.corpora.cleaning import clean
from rejoinder.corpora.files import File
from rejoinder.corpora.formats import read_dialogues
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

WORDS = st.sampled_from(["tea", "it's", "café", "привет", "so , then", "42", "well-known"])
TURNS = st.lists(
    st.lists(WORDS, min_size=1, max_size=4).map(lambda w: " ".join(w) + " ."), min_size=2, max_size=9
)
DAMAGE = st.sampled_from([*"\"'{}[]()<>,:;*%@&#-+\\\t\n\0\x15 9", "", "null", "-->", "__eou__", "♪", "1e999"])


def each(template, turns):
    return "".join(template.format(n=n, who="AB"[n % 2], text=text) for n, text in enumerate(turns))


def table(turns):
    rows = [[7, n, "AB"[n % 2], text] for n, text in enumerate(turns)]
    out = io.StringIO()
    csv.writer(out).writerows([["dialogue", "turn", "speaker", "text"], *reversed(rows)])
    return out.getvalue()


def convokit(turns):
    posts = [
        {"id": n, "conversation_id": 0, "text": t, "reply-to": n - 1 if n else None}
        for n, t in enumerate(turns)
    ]
    return "\n".join(map(json.dumps, reversed(posts)))


WRITERS = {
    "dialogues": lambda t: {"a.jsonl": json.dumps({"turns": t})},
    "messages": lambda t: {
        "a.json": json.dumps({"messages": [{"role": n % 2, "content": x} for n, x in enumerate(t)]})
    },
    "table": lambda t: {"a.csv": table(t)},
    "text": lambda t: {"a.txt": "\n".join(t)},
    "srt": lambda t: {"a.srt": each("{n}\n00:00:0{n},000 --> 00:00:0{n},500\n{text}\n\n", t)},
    "vtt": lambda t: {"a.vtt": "WEBVTT\n\n" + each("00:0{n}.000 --> 00:0{n}.500\n{text}\n\n", t)},
    "ass": lambda t: {"a.ass": each("Dialogue: 0,0:00:0{n}.00,0:00:0{n}.50,Default,,0,0,0,,{text}\n", t)},
    "opus": lambda t: {"a.xml": "<d>" + each('<s><time id="S" value="00:00:0{n},0"/>{text}</s>', t) + "</d>"},
    "callhome": lambda t: {"a.txt": each("{n}.00 {n}.50 {who}: {{laugh}} (({text}))\n", t)},
    "chat": lambda t: {"a.cha": each("*{who}:\t{text}\n%com:\tnote\n", t)},
    "convokit": lambda t: {"utterances.jsonl": convokit(t)},
    "cornell": lambda t: {
        "movie_lines.txt": each("L{n} +++$+++ u +++$+++ m +++$+++ {who} +++$+++ {text}\n", t),
        "movie_conversations.txt": f"u +++$+++ v +++$+++ m +++$+++ {[f'L{n}' for n in range(len(t))]}",
    },
    "dailydialog": lambda t: {
        "dialogues_test.txt": each("{text} __eou__ ", t),
        "dialogues_act_test.txt": "1 " * len(t),
    },
}


def parse(contents):
    files = [File(name, name, lambda text=text: io.BytesIO(text.encode())) for name, text in contents.items()]
    whole, report = CorpusSettings(dialogue_turns=0), Report()
    dialogues = clean(read_dialogues(files, whole, report), whole, report)
    return [[" ".join(turn.tokens) for turn in dialogue.turns] for dialogue in dialogues]


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, max_examples=20, deadline=None)
@given(turns=TURNS)
def test_what_is_written_is_read(name, turns):
    assert parse(WRITERS[name](turns)) == [turns]


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, max_examples=60, deadline=None)
@given(edits=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 6), DAMAGE), min_size=1, max_size=4))
def test_damage_gives_a_message_or_whole_dialogues(name, edits):
    contents = WRITERS[name](["tea or café ?", "it's 42 .", "so , then ."])
    for position, length, insert in edits:
        for file, text in contents.items():
            at = position % (len(text) + 1)
            contents[file] = text[:at] + insert + text[at + length :]
    with suppress(RejoinderError):
        assert all(len(turns) > 1 and all(turns) for turns in parse(contents))
