import csv
import re

import openpyxl
import pytest
from sklearn.metrics import f1_score

from rejoinder.errors import RejoinderError
from rejoinder.evaluation.sheets import Item, export_sheet, score_sheets

LABELS = ["inform", "inform", "question", "directive"]
ITEMS = [
    Item(model, ("Hello; how are you, Zoë?", 'Fine, "really".'), label, f"reply {4 * m + n}")
    for m, model in enumerate(["pretrained", "tuned"])
    for n, label in enumerate(LABELS)
]
ACTS = ["inform", "question", "question", "inform", *LABELS]


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as handle:
        return list(csv.reader(handle))


def save(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as handle:
        csv.writer(handle, **dialect).writerows(rows)
    return path


@pytest.fixture
def key(tmp_path):
    export_sheet(ITEMS, tmp_path / "sheet.csv", tmp_path / "key.json")
    return tmp_path / "key.json"


def filled(key, scores=None, acts=None):
    """The sheet's rows with answers, which are given in the order of ITEMS."""
    header, *rows = read(key.with_name("sheet.csv"))
    for row in rows:
        item = int(row[2].split()[1])
        row[3:] = scores[item] if scores else "", acts[item] if acts else ""
    return [header, *rows]


def score(key, *raters):
    return score_sheets([save(key.with_name(f"rater{n}.csv"), rows) for n, rows in enumerate(raters)], key)


def test_the_sheet_is_blind_shuffled_and_marked_as_utf8(key):
    sheet = key.with_name("sheet.csv")
    assert sheet.read_bytes().startswith(b"\xef\xbb\xbfitem,")
    _, *rows = read(sheet)
    assert not re.search("pretrained|tuned|inform|question|directive", str(rows))
    replies = [row[2] for row in rows]
    assert replies != sorted(replies) == [item.reply for item in ITEMS]
    assert rows[0][1] == 'A: Hello; how are you, Zoë?\nB: Fine, "really".'


def test_the_seed_decides_the_order_and_nothing_is_overwritten_unasked(key):
    sheet, other = key.with_name("sheet.csv"), key.with_name("other.csv")
    first = read(sheet)
    with pytest.raises(RejoinderError, match=r"key\.json already exists"):
        export_sheet(ITEMS, other, key)
    assert not other.exists()
    export_sheet(ITEMS, sheet, key, seed=0, overwrite=True)
    assert read(sheet) == first
    export_sheet(ITEMS, sheet, key, seed=1, overwrite=True)
    assert [row[2] for row in read(sheet)] != [row[2] for row in first]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_no_cell_can_run_as_a_formula(tmp_path, delimiter):
    texts = ["=1+1", "+1", "- yes", "@SUM(A1)", "\t=1", "\r\n=1", "fine;=1+1", "a\n=1"]
    sheet = tmp_path / "sheet.csv"
    export_sheet([Item("m", (text, text), "inform", text) for text in texts], sheet, tmp_path / "key.json")
    with sheet.open(encoding="utf-8-sig", newline="") as handle:
        cells = [cell for row in csv.reader(handle, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
    assert "'- yes" in [row[2] for row in read(sheet)]


def test_tables_follow_the_voting_rule(key):
    result = score(key, filled(key, "20022221", ACTS), filled(key, "21002211"), filled(key, "02202020"))
    assert result["raters"] == {"naturalness": 3, "act": 1}
    before, after = result["models"]["pretrained"], result["models"]["tuned"]
    assert before["naturalness"] == {"2": 0.25, "1": 0.25, "0": 0.5}
    assert after["naturalness"] == {"2": 0.75, "1": 0.25, "0": 0}
    assert before["control"]["accuracy"] == 0.5
    assert before["control"]["weighted_f1"] == pytest.approx(f1_score(LABELS, ACTS[:4], average="weighted"))
    assert before["control_usable"]["confusion"] == [[0, 0, 0], [0, 1, 1], [0, 0, 0]]
    assert after["control"]["accuracy"] == 1


def test_raters_may_fill_one_column_and_acts_are_voted_on(key):
    right, wrong = filled(key, acts=LABELS * 2), filled(key, acts=ACTS)
    figures = score(key, wrong, right, right)["models"]["pretrained"]
    assert (figures["control"]["accuracy"], figures["naturalness"]) == (1, None)
    assert score(key, wrong, right)["models"]["pretrained"]["control"]["accuracy"] == 0.5
    assert score(key, filled(key, "2" * 8))["models"]["tuned"]["control"] is None


@pytest.mark.parametrize("title", [["Ratings by Kim"], ["Ratings, by Kim", "", "", "", "", ""]])
@pytest.mark.parametrize(
    ("delimiter", "encoding"), [(";", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-16"), (",", "utf-8")]
)
def test_sheets_as_people_save_them(key, delimiter, encoding, title):
    plain = score(key, filled(key, "21021021", ACTS))
    header, *rows = filled(key, ["+2", "1.0", " 0", "2,00", *"1021"], [f"{act.title()} " for act in ACTS])
    rows = [[*row[::-1], "a note"] for row in reversed(rows)]
    header = [*(heading.upper() for heading in reversed(header)), "Notes"]
    table = [title, [], header, *rows[:3], [""] * 6, *rows[3:], []]
    assert score_sheets([save(key.with_name("kim.csv"), table, encoding, delimiter=delimiter)], key) == plain


def test_a_sheet_saved_as_a_workbook(key):
    rows = filled(key, [2, 1, 0, 2, 1, 0, 2, 1], ACTS)
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(key.with_name("kim.xlsx"))
    assert score_sheets([key.with_name("kim.xlsx")], key) == score(key, rows)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (3, "3", "Unknown naturalness '3'"),
        (3, "1.5", "Unknown naturalness '1.5'"),
        (3, "", "naturalness is empty"),
        (4, "qestion", "Unknown act 'qestion'. Did you mean 'question'"),
        (4, "", "act is empty"),
        (0, "r9", "item 'r9' is not in the key"),
    ],
)
def test_a_bad_cell_is_named_by_file_and_row(key, column, cell, message):
    rows = filled(key, "2" * 8, ACTS)
    rows[3][column] = cell
    # The header takes one line, and each item two.
    with pytest.raises(RejoinderError, match=rf"rater0\.csv, line 6(, item {rows[3][0]})?: {message}"):
        score(key, rows)


def test_incomplete_sheets_are_refused(key):
    rows = filled(key, "2" * 8)
    for table, message in [
        (rows[:-1], f"lacks the rows of 1 items, starting with {rows[-1][0]}"),
        ([*rows, rows[1]], "line 18: item .* already rated at .*line 2"),
        (rows[1:], "Unknown column 'item'"),
        (filled(key), "neither"),
    ]:
        with pytest.raises(RejoinderError, match=rf"rater0\.csv.*{message}"):
            score(key, table)


def test_wrong_files_are_refused(key):
    sheet = save(key.with_name("kim.csv"), filled(key, "2" * 8))
    with pytest.raises(RejoinderError, match="given 2 times"):
        score_sheets([sheet, sheet], key)
    with pytest.raises(RejoinderError, match="cannot both be"):
        export_sheet(ITEMS, key, key, overwrite=True)
    export_sheet(ITEMS, key.with_name("sheet.csv"), key, seed=1, overwrite=True)
    with pytest.raises(RejoinderError, match="another export"):
        score_sheets([sheet], key)
    key.write_text("[]")
    with pytest.raises(RejoinderError, match=r"key\.json is not the key"):
        score_sheets([sheet], key)
