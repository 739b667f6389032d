import json
from collections import defaultdict

import pytest


def dialogue(name, turns=2, **fields):
    return {"id": name, "turns": [f"turn {n} of {name}" for n in range(turns)], **fields}


@pytest.fixture
def split(save, load):
    def run(dialogues, **settings):
        return load(save("d.jsonl", "\n".join(map(json.dumps, dialogues))), **settings)

    return run


def sides(loaded, key=lambda name: name):
    found = defaultdict(set)
    for record in loaded.records:
        found[key(record["id"])].add(record["split"])
    return found


def sizes(loaded):
    return [len(split.ids) for split in loaded.corpus.splits.values()]


def test_the_split_follows_the_seed_and_not_the_order(split):
    dialogues = [dialogue(f"d{n}") for n in range(100)]
    first = split(dialogues)
    assert sizes(first) == [80, 10, 10]
    assert sides(split(dialogues[::-1])) == sides(first)
    assert sides(split(dialogues, split_seed=1)) != sides(first)


def test_given_splits_stand_even_where_they_leak(split):
    assert sizes(split([dialogue("a", split="train"), dialogue("a", split="TEST")])) == [1, 0, 1]


def test_a_copy_follows_the_split_that_was_given(split):
    loaded = split([*(dialogue(f"d{n}") for n in range(30)), dialogue("d3", split="test")])
    assert sides(loaded)["d3"] == {"test"} and sum(sizes(loaded)) == 31


def test_file_names_give_splits(save, load):
    for name in ("chat_train", "dev", "test/1"):
        save(f"c/{name}.jsonl", json.dumps(dialogue(name)))
    loaded = load(save("c/README.txt", "one\ntwo").parent)
    assert [turns[0] for turns in loaded.texts] == [
        "turn 0 of chat_train",
        "turn 0 of dev",
        "turn 0 of test / 1",
    ]


@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_together_despite_case_and_punctuation(split, seed):
    copies = [{"id": f"d{n}", "turns": [f"Turn 0, of D{n}!", f"turn-1 of d{n}"]} for n in range(40)]
    loaded = split([*(dialogue(f"d{n}") for n in range(40)), *copies], split_seed=seed)
    assert sizes(loaded) == [64, 8, 8]
    assert all(len(found) == 1 for found in sides(loaded).values())


def test_films_stay_whole_though_they_share_an_exchange(split):
    dialogues = [dialogue(f"{film}/{n}", source=film) for film in range(10) for n in range(9)]
    dialogues += [{"id": f"{film}/x", "source": film, "turns": ["Yes?", "No."]} for film in range(10)]
    loaded = split(dialogues)
    assert all(len(found) == 1 for found in sides(loaded, lambda name: name[0]).values())
    assert sizes(loaded) == [80, 9, 9]
    assert loaded.noted("skipped", "dialogues", "copy") == 2


def test_pieces_of_one_dialogue_stay_together(split):
    loaded = split([dialogue(f"d{n}", 12) for n in range(10)], dialogue_turns=4)
    assert sizes(loaded) == [24, 3, 3]
    assert all(len(found) == 1 for found in sides(loaded, lambda name: name.split("#")[0]).values())


@pytest.mark.parametrize("cut", [None, 5])
def test_one_long_source_is_divided_in_order(split, cut):
    loaded = split([dialogue("call", 100)], dialogue_turns=cut)
    assert [turn for turns in loaded.texts for turn in turns] == dialogue("call", 100)["turns"]
    assert [len(part.speakers) for part in loaded.corpus.splits.values()] == [80, 10, 10]


def test_uploads_of_one_film_do_not_leak(save, load):
    lines = [f"<s>This is the long line numbered {n} in our film.</s>" for n in range(121)]
    save("en/film/1.xml", f"<d>{''.join(lines[:100])}</d>")
    loaded = load(save("en/film/2.xml", f"<d>{''.join(lines[1:])}</d>").parents[1])
    homes = defaultdict(set)
    for record in loaded.records:
        for turn in record["turns"]:
            homes[turn["text"]].add(record["split"])
    assert all(len(found) == 1 for found in homes.values())
    assert all(sizes(loaded))


@pytest.mark.parametrize(
    ("turns", "expected"), [([2], [1, 0, 0]), ([2, 2], [2, 0, 0]), ([2, 2, 90], [1, 1, 1])]
)
def test_tiny_corpora_always_train_on_the_most(split, turns, expected):
    loaded = split([dialogue(f"d{n}", count) for n, count in enumerate(turns)])
    assert sizes(loaded) == expected
    assert len(loaded.corpus.splits["train"].speakers) >= max(turns)
