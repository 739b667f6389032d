"""Text files with a structure are read by it or refused, and it never becomes speech."""

import pytest

from rejoinder.errors import RejoinderError

STAMPS = [
    "14/02/2025, 18:05 - ",
    "2/14/25, 6:05\u202fPM - ",
    "14.02.25, 18:05 - ",
    "2025-02-14 6:05 p. m. - ",
    "14.2.2025 klo 18.05 - ",
    "2025/2/14 下午6:05 - ",
    "2025. 2. 14. 오후 6:05 - ",
    "\u200f١٤\u200f/٢\u200f/٢٠٢٥، ٦:٠٥ م - ",
    "14 Feb 2025, 18:05 – ",
    "14/02/2025 à 18:05 - ",
    "[14/02/2025, 18:05:09] ",
    "[2/14/25, 6:05:09\u202fPM] ",
    "[18:05, 14/02/2025] ",
    "Feb 14, 2025, 6:05:09 PM: ",
]
MESSAGES = [
    'Al changed the subject to "Plan: tea"',
    "Walkers: \u200eMessages and calls are end-to-end encrypted.",
    "Al Li: Note: we meet\n\nat 10:30 - sharp",
    "+44 7700 900123: <Medien ausgeschlossen>",
    "+44 7700 900123: \u200eimage omitted",
    "+44 7700 900123: This message was deleted",
    "+44 7700 900123: IMG-20250214-WA0001.jpg (file attached)\nHere?",
    "Al Li: Yes <This message was edited>",
]


@pytest.mark.parametrize("stamp", STAMPS)
def test_whatsapp_in_any_date_spelling(read, stamp):
    chat = read("_chat.txt", "".join(f"{stamp}{message}\n" for message in MESSAGES))
    assert chat.written == [["Note: we meet\n\nat 10:30 - sharp", "Here?", "Yes"]]
    assert chat.column("speaker") == [["Al Li", "+44 7700 900123", "Al Li"]]
    assert chat.noted("skipped", "utterances", "notice") == 5


@pytest.mark.parametrize(
    "content",
    [
        "1 your persona: i row.\n2 partner's persona: i knit.\n3 your persona: i sing.\n"
        "4 __SILENCE__\thello\t\tbye|hello\n5 a|b ?\tyes\n1 tea ?\tno\n",
        "text:your persona: i row.\\npartner's persona: i knit.\\nyour persona: i sing.\\n__SILENCE__\t"
        "labels:hello|hi\tlabel_candidates:bye|hello\nid:x\ttext:a__PIPE__b ?\tlabels:yes\t"
        "episode_done:True\ntext:tea ?\teval_labels:no\n",
    ],
    ids=["numbered", "fields"],
)
def test_parlai_personas_become_briefs(read, content):
    loaded = read("a.txt", content)
    assert loaded.written == [["hello", "a|b ?", "yes"], ["tea ?", "no"]]
    assert [record.get("briefs") for record in loaded.records] == [
        {"B": "i row.\ni sing.", "A": "i knit."},
        None,
    ]


@pytest.mark.parametrize(("within", "between"), [("\n", "\n\n"), ("\n\n", "\n\n\n"), ("\n\n", "\n\n---\n\n")])
def test_human_and_assistant_transcripts(read, within, between):
    first = [
        "System: Be kind.",
        "Human: Steps?",
        "Assistant: Two.\n\nFirst: boil.",
        "Human: Then?",
        "Assistant: Pour.",
    ]
    loaded = read("a.txt", within.join(first) + between + within.join(["Human: Tea?", "Assistant: Yes."]))
    assert loaded.written == [["Steps?", "Two.\n\nFirst: boil.", "Then?", "Pour."], ["Tea?", "Yes."]]
    assert loaded.records[0]["briefs"] == {"Assistant": "Be kind."}


def test_a_title_is_not_speech_and_a_third_speaker_is(read):
    assert read("a.txt", "Our chat\n\nHuman: Tea?\n\nAssistant: Yes.\n").written == [["Tea?", "Yes."]]
    assert read("a.txt", "Scene one\nAl: Tea?\nBo: Yes.\n").written == [["Tea?", "Yes."]]
    assert read("a.txt", "User: Tea?\nBo: Me too.\nAssistant: Yes.\n").written == [
        ["Tea?", "Me too.", "Yes."]
    ]


def test_a_wrapped_line_does_not_turn_names_into_words(read):
    assert read("a.txt", "Al: Tea or\ncoffee?\nBo:\tTea.\nAl:\tFine.\n").written == [
        ["Tea or\ncoffee?", "Tea.", "Fine."]
    ]


@pytest.mark.parametrize(
    ("line", "structure"),
    [
        ("al|Tea?|ask", "bars"),
        ("al\tTea?", "tabs"),
        ("al;Tea?;ask", "semicolons"),
        ("[09:15] <al> Tea?", "timestamps"),
        ("Al Li  0:03\nTea?", "timestamps"),
        ("Al — Today at 9:15 PM\nTea?", "timestamps"),
        ("Al (09:15): Tea?", "timestamps"),
        ("{10}{25}Tea?", "timestamps"),
        ("<turn who='al'>Tea?</turn>", "tags"),
        ("('Tea?', 'Yes.')", "values"),
        ("12. Tea?", "numbers"),
        ("- - Tea?\n  - Yes.", "YAML"),
        ("speaker: Al\ntext: Tea?", "named fields"),
    ],
)
def test_a_structure_that_is_not_read_is_named(read, line, structure):
    with pytest.raises(RejoinderError, match=rf"a\.txt, line 1: the lines hold .*{structure}.*--format text"):
        read("a.txt", f"{line}\n" * 3)
    assert "tea" in read("a.txt", f"{line}\n" * 3, format="text").corpus.words


def test_markup_files_are_refused_by_name(read):
    with pytest.raises(RejoinderError, match=r"YAML is not read.*--format text"):
        read("a.yaml", "talk: [Tea, Yes]\n")


def test_speech_that_only_resembles_a_structure_is_read(read):
    lines = ["10:30 suits me.", "2 of us, then, or 3?", "Well, yes; maybe.", "See you at 10:30", "<3 you"]
    assert read("a.txt", "\n".join(lines), dialogue_turns=0).written == [lines]


def test_end_marks_divide_a_line_into_turns(read):
    content = "Tea? __eou__ Yes.\nHi. __eou__ Cake? __eou__ __eot__ No. __eou__ __eot__\n"
    assert read("a.txt", content).written == [["Tea?", "Yes."], ["Hi. Cake?", "No."]]


def test_placeholders_never_become_words(load):
    turns = ["Well_comma_ hi __eou__ there __eou__", "[Deleted]", "<Media omitted>", "caf&eacute; &c;"]
    assert load([turns]).written == [["Well, hi there", "café &c;"]]
