import csv
import io

import openpyxl
import pytest

from rejoinder.errors import RejoinderError

ROWS = [
    ["Dialogue ID", "Turn", "SPEAKER", "Utterance", "Act", "Mood"],
    [1, 10, "Ben", 'It’s "Zoë";\nthe café.', "Inform", "calm"],
    [2, 1, "Ana", "Ready?", "question", "calm"],
    [1, 2, "Ana", "Which one, then?", "question", "cross"],
    [2, 2, "Ben", "Nearly.", "inform", "calm"],
    [2, 3, "Ben", "Two minutes.", "inform", "cross"],
    [2, 4, "ben", "Wait.", "directive", "cross"],
]
TEXTS = [
    ["which one , then ?", 'it\'s " zoë " ; the café .'],
    ["ready ?", "nearly . two minutes .", "wait ."],
]
UNTIDY = [["Study 4, export"], [], *ROWS[:3], [""] * 6, ROWS[0], *ROWS[3:]]


def delimited(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "delimiter"), [("t.csv", ","), ("t.csv", ";"), ("t.tsv", "\t"), ("t.txt", "\t")]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_as_spreadsheets_save_them(read, name, delimiter, encoding):
    table = read(name, delimited(UNTIDY, delimiter).encode(encoding))
    assert table.texts == TEXTS
    assert table.column("act") == [["question", "inform"], ["question", "inform", "directive"]]
    assert table.noted("skipped", "rows") == 2


def test_workbook(load, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes about the study"])
    sheet = book.create_sheet("Data")
    for row in UNTIDY:
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    table = load(tmp_path / "t.xlsx")
    assert table.texts == TEXTS
    assert table.noted("skipped", "sheets") == 1


def test_any_column_can_be_the_label_and_decides_folding(read):
    table = read("t.csv", delimited(ROWS), label="mood")
    assert table.corpus.label_names == {"mood": ("calm", "cross")}
    assert table.texts[1] == ["ready ?", "nearly .", "two minutes . wait ."]
    with pytest.raises(RejoinderError, match="Did you mean 'Mood'"):
        read("t.csv", delimited(ROWS), label="Moood")


def test_options_name_unusual_columns(read):
    content = "scene,pos,said\nx,2,Bye\nx,1,Hi\n"
    with pytest.raises(RejoinderError, match=r"--text-column\. Found: scene, pos, said"):
        read("t.csv", content)
    options = {"text_column": "SAID", "dialogue_column": "scene", "order_column": "pos"}
    assert read("t.csv", content, **options).texts == [["hi", "bye"]]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("Context,Response\nHi,Hello\nBye,Later\n", [["hi", "hello"], ["bye", "later"]]),
        ("conv_id,context,utterance\n1,sad,a\n1,sad,b\n", [["a", "b"]]),
        ("dialog,turn,text\n1,user,a\n1,bot,b\n", [["a", "b"]]),
        ("dialog,turn,text\n1,1,a\n1,2,b\n1,1,c\n", [["a", "b", "c"]]),
        ("dialog,text\n1,a\n,b\n2,c\n,d\n", [["a", "b"], ["c", "d"]]),
        ("turn,text\n1,a\n2,b\n1,c\n2,d\n", [["a", "b"], ["c", "d"]]),
        ("id,text\n7,a\n7,b\n8,c\n8,d\n", [["a", "b"], ["c", "d"]]),
        ("id,text\n1,NA\n2,null\n", [["na", "null"]]),
        ("dialog,split,text\n1,train,a\n1,train,b\n1,Dev,c\n1,Dev,d\n", [["a", "b"], ["c", "d"]]),
        ('speaker\ttext\nA\t"Well\nB\tso" be it\n', [['" well', 'so " be it']]),
    ],
)
def test_layouts(read, content, texts):
    assert read("t.csv", content).texts == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("speaker,text\nA,Hi\nB,Well, no\n", "line 3: has 3 cells"),
        ('speaker,text\nA,Hi\nB,"Well\nA,Bye\n', "line 3: a quoted cell"),
        ("turn,text\n1,a\n2,b\nthird,c\n", "line 4: the turn number 'third'"),
        ("split,text\ntrian,a\n", "line 2: Unknown split 'trian'. Did you mean 'train'"),
        ("text,Text\na,b\n", "two columns are named"),
        ("", "the table is empty"),
    ],
)
def test_malformed_tables_are_named(read, content, message):
    with pytest.raises(RejoinderError, match=message):
        read("t.csv", content)
