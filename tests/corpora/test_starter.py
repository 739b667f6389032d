import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from rejoinder.corpora import starter
from rejoinder.corpora.dialogue import Dialogue


@pytest.fixture(scope="module")
def corpus() -> list[Dialogue]:
    return list(starter.dialogues())


def scripts(corpus, *splits):
    return [tuple(turn.text for turn in d.turns) for d in corpus if not splits or d.split in splits]


def test_sizes(corpus):
    assert Counter(d.split for d in corpus) == {"train": 3000, "validation": 300, "test": 300}
    assert {len(d.turns) for d in corpus} == set(range(4, 11))
    assert len({d.id for d in corpus}) == len(corpus)


def test_acts_come_in_natural_proportions(corpus):
    acts = Counter(turn.labels["act"] for d in corpus for turn in d.turns)
    shares = {act: count / acts.total() for act, count in acts.items()}
    natural = {"inform": 0.45, "question": 0.29, "directive": 0.17, "commissive": 0.09}
    assert shares == pytest.approx(natural, abs=0.03)


def test_no_notation_reaches_the_text(corpus):
    for script in scripts(corpus):
        for text in script:
            assert re.fullmatch(r"[A-Z][A-Za-z',.?! ]*[.?!]", text), text
            assert not re.search(r" [ ,.?!]|[,.?!]{2}", text), text


def test_held_out_dialogues_and_many_of_their_openers_are_new(corpus):
    train = scripts(corpus, "train")
    openers = {script[0] for script in train}
    assert len(openers) > 500
    for split in ("validation", "test"):
        held_out = scripts(corpus, split)
        assert not set(held_out) & set(train)
        assert len({script[0] for script in held_out} - openers) > 100


def test_wording_is_varied_but_sometimes_dull(corpus):
    texts = [text for script in scripts(corpus, "train") for text in script]
    assert len({word for text in texts for word in re.findall(r"[a-z']+", text.lower())}) > 1000
    dull = sum(text in ("I don't know.", "I see.", "OK.") for text in texts)
    assert 0.01 < dull / len(texts) < 0.1


def test_the_same_turn_is_followed_by_different_acts(corpus):
    following = defaultdict(list)
    for dialogue in corpus:
        for turn, reply in pairwise(dialogue.turns):
            following[turn.text].append(reply.labels["act"])
    recurring = [set(acts) for acts in following.values() if len(acts) >= 5]
    assert sum(len(acts) > 1 for acts in recurring) > len(recurring) / 3


def test_a_detail_carries_across_turns(corpus):
    towns = [re.findall(r"\b(?:Oxford|Bristol|Leeds|York)\b", " ".join(s)) for s in scripts(corpus)]
    repeated = [named for named in towns if len(named) > 1]
    assert len(repeated) > 20
    assert sum(len(set(named)) == 1 for named in repeated) > 0.9 * len(repeated)


def test_another_process_writes_the_same_corpus(corpus):
    code = "from rejoinder.corpora.starter import dialogues; print(list(dialogues()))"
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    same = printed.strip() == str(corpus)  # Outside the assert, or pytest would diff megabytes.
    assert same


def test_every_grammar_file_is_listed_for_cache_keys():
    folder = Path(starter.__file__).parent
    assert set(starter.GRAMMAR_FILES) == {*folder.glob("*.toml"), *folder.glob("*.py")}
