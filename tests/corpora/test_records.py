"""A field means the same in every container."""

import csv
import json

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from rejoinder.corpora.loading import load_corpus
from rejoinder.errors import RejoinderError


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def rows(header, *values):
    return [dict(zip(header.split(), row, strict=True)) for row in values]


def shown(loaded):
    """Each dialogue as one string: a brief in braces, and a turn that is only context in brackets."""
    return [
        " / ".join(
            [f"{{{brief}}}" for brief in record.get("briefs", {}).values()]
            + [f"[{turn['text']}]" if "weight" in turn else turn["text"] for turn in record["turns"]]
        )
        for record in loaded.records
    ]


@pytest.fixture(params=["csv", "xlsx", "json", "jsonl", "parquet", "list"])
def stored(request, tmp_path, load):
    def store(records, **settings):
        path = tmp_path / f"data.{request.param}"
        header = list({key: None for record in records for key in record})
        values = [[record.get(key) for key in header] for record in records]
        cells = [header] + [
            [json.dumps(v) if isinstance(v, list | dict) else v for v in row] for row in values
        ]
        if request.param == "csv":
            with path.open("w", newline="", encoding="utf-8") as handle:
                csv.writer(handle).writerows(cells)
        elif request.param == "xlsx":
            book = openpyxl.Workbook()
            for row in cells:
                book.active.append(row)
            book.save(path)
        elif request.param == "parquet":
            columns = {key: [record.get(key) for record in records] for key in header}
            pyarrow.parquet.write_table(pyarrow.table(columns), path)
        else:
            path.write_text(
                json.dumps(records) if request.param == "json" else "\n".join(map(json.dumps, records))
            )
        return load(records if request.param == "list" else path, held_out_share=0, **settings)

    return store


ASK, YES, NO = says("user", "Tea?"), says("assistant", "Yes."), says("assistant", "Go away.")
LAYOUTS = {
    "alpaca": (
        rows("instruction input output text", ("Count.", "", "One.", "x"), ("Spell.", "cat", "C-a-t.", "x")),
        ["Count. / One.", "Spell.\ncat / C-a-t."],
    ),
    "passage": (rows("context question answer", ("Bo ran.", "Who ran?", "Bo.")), ["Bo ran.\nWho ran? / Bo."]),
    "history": (
        rows("system history instruction output", ("Be kind.", [["Hi.", "Hello."]], "Tea?", "Yes.")),
        ["{Be kind.} / Hi. / Hello. / Tea? / Yes."],
    ),
    "spelling": (
        rows("System_Prompt PROMPT Completion", ("Be kind.", "Tea?", "Yes.")),
        ["{Be kind.} / Tea? / Yes."],
    ),
    "conversational": (
        rows("prompt completion", ([says("system", "Be kind."), ASK], [YES])),
        ["{Be kind.} / Tea? / Yes."],
    ),
    "an answer in JSON": (
        rows("instruction output", ("List.", '["a", "b"]'), ("Cast.", '[{"name": "Al", "role": "cook"}]')),
        ['List. / ["a", "b"]', 'Cast. / [{"name": "Al", "role": "cook"}]'],
    ),
    "two speakers": (rows("user assistant", ("Tea?", "Yes.")), ["Tea? / Yes."]),
    "preference": (rows("prompt rejected chosen", ("Tea?", "Go away.", "No")), ["Tea? / No"]),
    "implicit prompt": (rows("chosen rejected", ([ASK, YES], [ASK, NO])), ["Tea? / Yes."]),
    "repeated prompt": (rows("prompt chosen rejected", ("Tea?", [ASK, YES], [ASK, NO])), ["Tea? / Yes."]),
    "messages of the rejected": (rows("messages chosen rejected", ([ASK, NO], YES, NO)), ["Tea? / Yes."]),
    "preferred output": (
        rows("input preferred_output non_preferred_output", ({"messages": [ASK]}, [YES], [NO])),
        ["Tea? / Yes."],
    ),
    "preference transcript": (
        rows("chosen rejected", ("\n\nHuman: Tea?\n\nAssistant: Yes.", "\n\nHuman: Tea?\n\nAssistant: No.")),
        ["Tea? / Yes."],
    ),
    "open transcript": (rows("prompt response", ("Human: Tea?\n\nAssistant:", "Yes.")), ["Tea? / Yes."]),
    "false label": (rows("prompt completion label", ("A?", "B.", False), ("C?", "D.", True)), ["C? / D."]),
    "bad chat": (rows("messages kto_tag", ([ASK, NO], False), ([ASK, YES], True)), ["Tea? / Yes."]),
    "distractor": (
        rows(
            "Context Utterance Label",
            ("a __eou__ b __eou__ __eot__ c __eot__", "d __eou__", 1),
            ("e", "f", 0),
        ),
        ["a b / c / d"],
    ),
    "classes": (rows("prompt reply label", ("A?", "B.", 0), ("C?", "D.", 2)), ["A? / B.", "C? / D."]),
    "numeric target": (rows("text target", ("Tea?", 0.5), ("Yes.", 1.0)), ["Tea? / Yes."]),
    "addressee": (rows("speaker text target", ("Al", "Tea?", "Bo"), ("Bo", "Yes.", "Al")), ["Tea? / Yes."]),
    "numeric answer": (rows("question answer", ("Two and two?", 4)), ["Two and two? / 4"]),
    "weight": (
        [{"messages": [ASK, {**NO, "weight": 0}, {**YES, "weight": 1}]}],
        ["Tea? / [Go away.] / Yes."],
    ),
    "refusal": ([{"messages": [ASK, says("assistant", None, refusal="I cannot.")]}], ["Tea? / [I cannot.]"]),
    "tools": (
        [
            {
                "messages": [
                    ASK,
                    says("assistant", None, tool_calls=[{"id": "1"}]),
                    says("kettle", "hot"),
                    YES,
                ]
            },
            {"messages": [ASK, says("Tool_Response", "hot"), says("pantry", '{"tea": 2}'), YES]},
            {"messages": [ASK, says("assistant", "<think>Hm.</think><tool_call>f()</tool_call>"), YES]},
        ],
        ["Tea? / Yes."] * 3,
    ),
    "third speaker": ([{"messages": [ASK, says("guest", "Me too."), YES]}], ["Tea? / Me too. / Yes."]),
    "a row a message": (
        rows(
            "chat_id role content weight",
            *[(1, "System", "Be kind.", 1), (1, "user", "Tea?", 1), (1, "ipython", "hot", 1)],
            *[(1, "assistant", "Go away.", 0), (1, "assistant", "Yes.", 1)],
        ),
        ["{Be kind.} / Tea? / [Go away.] / Yes."],
    ),
    "system speaks": (
        rows("dialogue_id speaker text", (1, "system", "Hello."), (1, "user", "Tea?"), (1, "system", "Yes.")),
        ["Hello. / Tea? / Yes."],
    ),
    "tree": (
        rows("id parent_id text", (3, 1.0, "No."), (1, None, "Tea?"), (2, 1.0, "Yes."), (4, 2.0, "Good.")),
        ["Tea? / No.", "Tea? / Yes. / Good."],
    ),
    "tree of roles": (
        rows(
            "id parent role text",
            (1, None, "user", "Tea?"),
            (2, 1, "assistant", "Yes."),
            (3, 1, "assistant", "No."),
        ),
        ["Tea? / Yes.", "Tea? / No."],
    ),
    "deleted post": (
        rows(
            "comment_id parent_id body",
            ("a", "t3_z", "Tea?"),
            ("b", "t1_a", "[deleted]"),
            ("c", "t1_b", "Rude."),
        )
        + rows("comment_id parent_id body", ("d", "t1_a", "Yes.")),
        ["Tea? / Yes."],
    ),
    "schema-guided": (
        [
            {
                "dialogue_id": "1",
                "turns": rows("speaker utterance turn_id", ("USER", "Tea?", "0"), ("SYSTEM", "Yes.", "1")),
            }
        ],
        ["Tea? / Yes."],
    ),
    "list of texts": (rows("dialog", (["Tea?", "Yes."],)), ["Tea? / Yes."]),
    "stray rows": (
        rows("text", ("One.",), ("Two.",), *[("Human: Tea?\nAssistant: Yes.",)] * 2),
        ["Tea? / Yes."] * 2,
    ),
    "a quotation": (
        rows("text", ("Look:",), ("Al: Hi\nBo: Bye",), ("Ha.",)),
        ["Look: / Al: Hi\nBo: Bye / Ha."],
    ),
    "an empty chat": (rows("id messages", (1, [ASK, YES]), (2, None)), ["Tea? / Yes."]),
    "templates": (
        rows(
            "text",
            ("### Human: Tea?### Assistant: Yes.",),
            ("<|im_start|>user\nTea?<|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>",),
            ("<s>[INST] Tea? [/INST] Yes. </s>",),
            ("Al: Tea?\nBo: Yes.",),
            ("Tea? __eou__ Yes. __eou__",),
        ),
        ["Tea? / Yes."] * 5,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(stored, layout):
    records, expected = LAYOUTS[layout]
    loaded = stored(records)
    assert shown(loaded) == expected
    assert list(loaded.corpus.label_names) == (["act"] if layout == "classes" else [])


def test_a_brief_goes_to_whoever_answers(stored):
    split = stored([{"messages": [says("system", "Be kind."), ASK, YES]}]).corpus.splits["train"]
    assert split.briefs(np.arange(2)) == ["", "Be kind."]


def test_asking_for_a_label_keeps_both_of_its_classes(stored):
    loaded = stored(rows("prompt reply label", ("A?", "B.", 0), ("C?", "D.", 1)), label="label")
    assert loaded.column("label") == [[None, "0"], [None, "1"]]


def test_a_numeric_target_is_never_the_reply_unless_named(stored):
    records = rows("input target", ("Fine film.", 1), ("Dull film.", 0))
    with pytest.raises(RejoinderError, match="--text-column"):
        stored(records)
    assert shown(stored(records, text_column="target")) == ["Fine film. / 1", "Dull film. / 0"]


def test_labels_and_keys_that_differ_in_case_or_spacing_are_one():
    turns = [
        {"text": "a", "ACT": "Question", "Tone": "Very Dry"},
        {"text": "b", "act ": "question", "tone": "very  dry"},
    ]
    corpus = load_corpus([{"turns": turns}])
    assert corpus.label_names == {"Tone": ("Very Dry",), "act": ("question",)}
    assert [column.tolist() for column in corpus.splits["train"].labels.values()] == [[0, 0], [0, 0]]


def test_shapes_may_mix_in_one_file(read):
    records = [
        {"messages": [ASK, YES]},
        {"prompt": "A?", "chosen": "B."},
        {"Prompt": "C?", "completion": "D."},
    ]
    assert shown(read("a.jsonl", "\n".join(map(json.dumps, records)))) == [
        "Tea? / Yes.",
        "A? / B.",
        "C? / D.",
    ]


def test_a_tree_inside_one_dialogue(load):
    messages = [{"id": 1, **ASK}, {"id": 2, "parent_id": 1, **YES}, {"id": 3, "parent_id": 1, **NO}]
    assert shown(load([{"messages": messages}])) == ["Tea? / Yes.", "Tea? / Go away."]


def test_tool_output_that_no_call_announces(load):
    output = {"type": "function_call_output", "output": "hot"}
    assert shown(load([[ASK, says("kettle_api", "hot"), output, YES]])) == ["Tea? / Yes."]


def test_a_multiwoz_folder(save, load, tmp_path):
    for split, text in (("train", "Tea?"), ("dev", "Cake?")):
        turns = rows("speaker utterance", ("USER", text), ("SYSTEM", "Yes."))
        save(
            f"woz/{split}/dialogues_001.json", json.dumps([{"dialogue_id": split, "turns": turns}], indent=1)
        )
    save("woz/schema.json", json.dumps([{"service_name": "cafe", "slots": [{"name": "drink"}]}], indent=1))
    save("woz/dialog_acts.json", json.dumps({"train": {"0": {"dialog_act": {}}}}, indent=1))
    save("woz/requirements.txt", "absl-py==1.0\nnumpy==1.2\n")
    loaded = load(tmp_path / "woz")
    assert shown(loaded) == ["Tea? / Yes.", "Cake? / Yes."]
    assert [record["split"] for record in loaded.records] == ["train", "validation"]


def test_a_list_as_python_prints_it(read):
    assert shown(read("a.csv", f'messages\n"{[ASK, YES]}"\n')) == ["Tea? / Yes."]


def test_empathetic_dialogues_are_not_quoted(read):
    content = 'conv_id,utterance_idx,utterance\n1,1,"Well_comma_ no.\n1,2,A 5" nail?,other|replies\n'
    assert shown(read("a.csv", content)) == ['Well, no. / A 5" nail?']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (",who,said\n0,Al,Hi\n1,Bo,Hello\n", r"line 1: .* Found: who, said\."),
        ("Notes\nwho;said;kind\nAl;Well, so, then, no.;answer\n", r"line 2: .* Found: who, said, kind\."),
        ("parent_id,text\n,Tea?\n1,Yes.\n", "has a parent's id but not its own"),
        ("id,parent_id,text\n1,2,a\n2,1,b\n", "line 2: .* circle"),
        ('messages\n"[{""role"": ""user"", ""conte"\n', "line 2: the list .* is not valid JSON"),
        ("dialog\n\"['Tea?' 'Yes.']\"\n", "line 2: the list .* is not valid JSON"),
    ],
)
def test_what_cannot_be_read_is_named(read, content, message):
    with pytest.raises(RejoinderError, match=message):
        read("a.csv", content)
