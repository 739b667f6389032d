import json

import pytest

from rejoinder.corpora.files import read_json_lines, read_lines
from rejoinder.errors import RejoinderError

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "What is <s>?"}, {"type": "image_url"}]},
    {"role": "assistant", "content": None, "tool_calls": []},
    {"role": "tool", "content": "42"},
    {"role": "assistant", "content": "A tag."},
]
SHAREGPT = [{"from": "human", "value": "What is <s>?"}, {"from": "gpt", "value": "A tag."}]


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def post(name, parent, **more):
    return {"id": name, "conversation_id": "a", "speaker": name, "text": name, "reply-to": parent, **more}


@pytest.mark.parametrize("record", [{"messages": MESSAGES}, {"conversations": SHAREGPT}, MESSAGES])
def test_chat_logs_as_json_or_json_lines(read, record):
    expected = ["what is < s > ?", "a tag ."]
    assert read("a.jsonl", lines(record, record)).texts == [expected] * 2
    assert read("b.json", lines(record, record)).texts == [expected] * 2
    assert read("c.json", json.dumps([record, record], indent=1)).texts == [expected] * 2
    assert read("d.json", json.dumps(record, indent=1)).texts == [expected]


def test_simulated_dialogues_load_and_only_strings_are_labels(read):
    turn = {
        "speaker": "B",
        "text": "Yes.",
        "act": "inform",
        "tone": "dry",
        "reward": 0.5,
        "terms": {"a": 1.0},
    }
    content = lines({"turns": ["Tea?", turn], "stop": "dull"})
    assert read("a.jsonl", content).corpus.label_names == {"act": ("inform",), "tone": ("dry",)}
    chosen = read("a.jsonl", content, label="tone").corpus
    assert list(chosen.label_names) == ["tone"]
    assert chosen.splits["train"].labels["tone"].tolist() == [-1, 0]
    with pytest.raises(RejoinderError, match="Did you mean 'tone'"):
        read("a.jsonl", content, label="tones")


def test_an_empty_turn_does_not_swap_the_speakers_after_it(read):
    loaded = read("a.jsonl", lines({"turns": ["a", " ", "b", "c"]}))
    assert loaded.corpus.splits["train"].speakers.tolist() == [0, 0, 1]


def test_convokit_trees_in_any_order(save, load):
    posts = [post("d", "b"), post("c", "b", meta={"act": "x"}), post("a", None), post("b", "a")]
    save("kit/speakers.json", "{}")
    save("kit/conversations.json", json.dumps({"a": {"meta": {"split": "test"}}}))
    for key in ("reply-to", "reply_to"):
        kit = load(save("kit/utterances.jsonl", lines(*posts).replace("reply-to", key)).parent)
        assert kit.texts == [["a", "b", "c"], ["a", "b", "d"]]
        assert kit.column("act")[0] == [None, None, "x"]
        assert {record["split"] for record in kit.records} == {"test"}


def test_cornell_by_folder_or_by_either_file(save, load):
    rows = [("L2", "Un café."), ("L1", "And for <u>you</u>?"), ("L3", ""), ("L9", "Unused.")]
    content = "".join(f"{n} +++$+++ u0 +++$+++ m0 +++$+++ {n} +++$+++ {text}\n" for n, text in rows)
    first = save("c/movie_lines.txt", content.encode("latin-1"))
    with pytest.raises(RejoinderError, match=r"needs movie_conversations\.txt"):
        load(first)
    second = save("c/movie_conversations.txt", "u0 +++$+++ u1 +++$+++ m0 +++$+++ ['L1', 'L2', 'L3']\n")
    for path in (first, second, first.parent):
        assert load(path).texts == [["and for you ?", "un café ."]]
    assert load(first).noted("skipped", "lines") == 1
    save("c/movie_conversations.txt", "\nu0 +++$+++ u1 +++$+++ m0 +++$+++ ['L1', 'L7']\n")
    with pytest.raises(RejoinderError, match="line 2: names the line L7"):
        load(first)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"turns": ["a", "b"]}\n\n{"turns": [}\n', "line 3: is not valid JSON"),
        ("a.jsonl", '{"turns": ["a", "b"]}\n{"turn": []}\n', 'line 2: found no "turns" .* Found: turn'),
        ("a.jsonl", '{"turns": ["a", {"txt": "b"}]}', "line 1: turn 2"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.json", '[\n{"messages": []},\n{"messages": [}]', "line 3: is not valid JSON"),
        ("a.json", '[{"messages": []}, {"messages": [3]}]', "record 2: turn 1"),
        ("utterances.jsonl", lines(post("a", "b"), post("b", "a")), "line 1: .* circle"),
        ("utterances.jsonl", lines(post("a", None), post("a", "a")), "line 2: .* used twice"),
    ],
    ids=range(8),
)
def test_malformed_json_is_named(read, name, content, message):
    with pytest.raises(RejoinderError, match=message):
        read(name, content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_other_input_files(save, encoding):
    path = save("in.jsonl", '"It’s a café"\r\n\r\n  [1] \r\n'.encode(encoding))
    assert list(read_json_lines(path)) == [(1, "It’s a café"), (3, [1])]
    assert read_lines(path) == ['"It’s a café"', "[1]"]
    with pytest.raises(RejoinderError, match=r"gone\.txt: cannot be read: No such file"):
        read_lines(path.with_name("gone.txt"))
