import gzip
import json
import shutil
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import product

import numpy as np
import pytest
import torch

import rejoinder
from rejoinder import CorpusSettings, RejoinderError
from rejoinder.agents.partners import FunctionPartner
from rejoinder.corpora import download
from rejoinder.corpora.bargaining.scenarios import brief_of, choice_of, points, scenario_key, shares
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.corpora.writing import dialogue_records
from rejoinder.envs.games import Games
from rejoinder.envs.task import Turn
from rejoinder.envs.tasks.negotiation import Negotiation, firm
from rejoinder.envs.tasks.offers import deal_in, offer_in
from rejoinder.jobs.games import open_task

SCENARIO = {"counts": [1, 4, 1], "values": {"a": [0, 2, 2], "b": [4, 1, 2]}}
TALK = "YOU: 2 hats and the basketball for me <eos> THEM: fine <eos> YOU: <selection>"


def line(own="1 0 4 2 1 2", talk=TALK, output="0 2 1 1 2 0", other="1 4 4 1 1 2"):
    items = output if "<" in output else " ".join(f"item{at % 3}={n}" for at, n in enumerate(output.split()))
    parts = {"input": own, "dialogue": talk, "output": items, "partner_input": other}
    return " ".join(f"<{tag}> {text} </{tag}>" for tag, text in parts.items()) + "\n"


MIRROR = line(
    "1 4 4 1 1 2",
    TALK.replace("YOU", "X").replace("THEM", "YOU").replace("X", "THEM"),
    "1 2 0 0 2 1",
    "1 0 4 2 1 2",
)


@pytest.fixture
def clone(tmp_path):
    data = tmp_path / "clone" / "src" / "data" / "negotiate"
    data.mkdir(parents=True)
    (data / "train.txt").write_text(line() + MIRROR + "\n" + line(output="<disagree> " * 6))
    # The training scenario, with books and balls exchanged.
    (data / "val.txt").write_text(line("1 2 4 2 1 0", other="1 2 4 1 1 4"))
    (data / "test.txt").write_text(line("1 6 4 1 1 0"))
    (data / "selfplay.txt").write_text("1 0 1 1 3 3\n1 1 1 0 3 3\n")
    (data / "data.txt").write_text(
        "1 0 4 2 1 2 YOU: hi <eos> THEM: <selection> item0=0 <eos> reward=8 agree\n"
    )
    (tmp_path / "clone" / "requirements.txt").write_text("torch\nnumpy\n")
    return tmp_path / "clone"


@pytest.mark.parametrize("zipped", [False, True])
def test_a_clone_or_its_zip_gives_each_negotiation_once(clone, zipped):
    corpus = rejoinder.load_corpus(shutil.make_archive(clone, "zip", clone) if zipped else clone)
    agreed, failed = dialogue_records(corpus, "train")
    assert [len(split.games) for split in corpus.splits.values()] == [2, 1, 1]
    assert agreed["scenario"] == SCENARIO and agreed["rewards"] == {"a": 6, "b": 6}
    assert agreed["chosen"] == {"a": "book=0 hat=2 ball=1", "b": "book=1 hat=2 ball=0"}
    assert agreed["briefs"]["b"] == "1 book worth 4, 4 hats worth 1, 1 ball worth 2"
    assert "chosen" not in failed and failed["rewards"] == {"a": 0, "b": 0}


def test_it_is_downloaded_and_checked_by_its_git_blob_ids(clone, monkeypatch):
    data, files = clone / "src" / "data" / "negotiate", download.DOWNLOADS["dealornodeal"].files
    if not shutil.which("git"):
        pytest.skip("git is the oracle")
    ids = {
        name: "git:" + subprocess.check_output(["git", "hash-object", data / name], text=True).strip()
        for name in files
    }
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=data)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("REJOINDER_CACHE", str(clone.with_name("cache")))
        source = download.DOWNLOADS["dealornodeal"]._replace(
            address=f"http://127.0.0.1:{server.server_port}", files=ids
        )
        monkeypatch.setitem(download.DOWNLOADS, "dealornodeal", source)
        fetched = rejoinder.load_corpus("dealornodeal")
        server.shutdown()
    assert (
        fetched.fingerprint
        == rejoinder.load_corpus(clone).fingerprint
        == rejoinder.load_corpus("dealornodeal").fingerprint
    )


def test_swapped_copies_keep_their_deals_and_stay_out_of_held_out_scenarios(clone):
    corpus = rejoinder.load_corpus(clone, CorpusSettings(augment=True))
    records = list(dialogue_records(corpus, "train"))
    for record in records:
        told = record["briefs"]["a"] == brief_of(record["scenario"], "a")
        assert told or ("chosen" in record and all(turn["weight"] == 0 for turn in record["turns"]))
    copies = [record for record in records if record["id"].endswith("picks")]
    assert len(records) == 15 and len(copies) == 5 and len(corpus.splits["test"].games) == 1
    for record in copies:
        counts = tuple(record["scenario"]["counts"])
        assert choice_of(offer_in(record["turns"][0]["text"], counts)) == record["chosen"]["a"]
        assert record["rewards"] == {"a": 6, "b": 6}
        assert scenario_key(record["scenario"]) != scenario_key(
            corpus.splits["validation"].games[0]["scenario"]
        )


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (line()[:60], "expected <input>"),
        (line(talk="ME: hi"), "YOU: or THEM:"),
        (line(output="1 1 1 1 1 1"), "do not add up"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, bad, message):
    (path := tmp_path / "val.txt.gz").write_bytes(gzip.compress((line() + bad).encode()))
    with pytest.raises(RejoinderError, match=f"val.txt.gz, line 2: .*{message}"):
        rejoinder.load_corpus(path)


def test_converting_keeps_briefs_choices_and_outcomes(cli, tmp_path):
    assert cli("corpus", "convert", "bargains", "--out", tmp_path / "b.jsonl").status == 0
    before, after = (
        list(dialogue_records(rejoinder.load_corpus(name), "test"))
        for name in ("bargains", tmp_path / "b.jsonl")
    )
    assert before == after and before[0].keys() >= {"scenario", "briefs", "chosen", "rewards"}


def test_a_choice_that_is_no_text_is_named(tmp_path):
    (path := tmp_path / "c.jsonl").write_text(json.dumps({"turns": ["a", "b"], "chosen": {"A": [1]}}))
    with pytest.raises(RejoinderError, match='line 1: "chosen" must give a text'):
        rejoinder.load_corpus(path)


def outcome(first, second, last="<selection>", before="deal"):
    turns = [Turn("a", "I want the hats."), Turn("b", before), Turn("a", last)]
    return Negotiation(None).outcome(SCENARIO, turns, {"a": choice_of(first), "b": choice_of(second)})


def test_points_and_pareto_optimality_follow_their_definitions():
    splits = [
        (own, tuple(np.subtract(SCENARIO["counts"], own))) for own in product(range(2), range(5), range(2))
    ]
    scores = [(np.dot(a, [0, 2, 2]), np.dot(b, [4, 1, 2])) for a, b in splits]
    for (a, b), (x, y) in zip(splits, scores, strict=True):
        beaten = any((p > x and q >= y) or (q > y and p >= x) for p, q in scores)
        found = outcome(a, b)
        assert found.rewards == {"a": x, "b": y}
        assert found.figures == {
            "agreed": 1,
            "yes_but": 0,
            "pareto": not beaten,
            "despite_refusal": 0,
            "as_said": a == (0, 4, 0),
        }


@pytest.mark.parametrize(
    ("answer", "qualified"),
    [
        ("Ok, I'll take the hats.", 1),
        ("Sounds good, I get 2 hats", 1),
        ("Ok, I'll take the book and ball.", 0),
        ("I'll take the hats, ok?", 0),
        ("Ok, that is what I wanted", 0),
    ],
)
def test_agreeing_to_other_terms_is_noticed(answer, qualified):
    assert outcome((0, 4, 0), (1, 0, 1), before=answer).figures["yes_but"] == qualified


def test_picks_that_clash_or_leave_something_or_come_at_the_cap_score_nothing():
    for found in (
        outcome((0, 4, 1), (1, 0, 1)),
        outcome((0, 4, 0), (1, 0, 0)),
        outcome((0, 4, 0), (1, 0, 1), "a fine selection"),
    ):
        assert (
            found.rewards == {"a": 0, "b": 0}
            and found.figures["agreed"] == 0
            and "pareto" not in found.figures
        )
    assert outcome((0, 4, 0), (1, 0, 1), before="No deal.").figures["despite_refusal"] == 1


@pytest.mark.parametrize(
    ("text", "share"),
    [
        ("I want the hats and a book.", (1, 3, 0)),
        ("You can have 1 hat and the ball", (2, 2, 0)),
        ("the books for me, the rest for you", (2, 0, 0)),
        ("I'll give you two hats if I get everything else", (2, 1, 1)),
        ("I need one book, you take the rest of the books and all the hats and the ball", (1, 0, 0)),
        ("I don't want the hats", None),
        ("I get the rest", None),
        ("I want 4 books", None),
        ("the ball or a hat for me", None),
    ],
)
def test_plain_offers_are_read_and_others_are_not(text, share):
    assert offer_in(text, (2, 3, 1)) == share


@pytest.mark.parametrize("seed", range(3))
def test_the_firm_partner_never_settles_for_under_half(seed):
    task, random = open_task("negotiation"), np.random.default_rng(seed)

    def pushy(history, brief, choices=None):
        numbers = [int(word) for word in brief.replace(",", "").split() if word.isdigit()]
        if choices:
            said = deal_in(history, tuple(numbers[::2]))
            return choice_of(said) if said and random.random() < 0.5 else random.choice(choices)
        asked = [random.integers(count + 1) for count in numbers[::2]]
        return random.choice(
            ["Deal.", "<selection>", *["I want {} books, {} hats and {} balls".format(*asked)] * 4]
        )

    players = {"a": FunctionPartner(pushy if seed else firm), "b": FunctionPartner(firm)}
    games = Games(task, task.scenarios("test"), WordVocabulary(()), torch.device("cpu")).played(
        players, random
    )
    for game in games:
        assert (
            points(
                game["scenario"]["values"]["b"],
                shares(tuple(game["scenario"]["counts"]))[game["chosen"]["b"]],
            )
            >= 5
        )
    assert sum(game["figures"]["agreed"] for game in games) > (3 if seed else 50)


def test_the_real_corpus_has_its_known_scenarios_and_the_rules_read_its_plain_deals(real_corpora):
    corpus = rejoinder.load_corpus(real_corpora / "dealornodeal", CorpusSettings(augment=True))
    task = Negotiation(corpus)
    test, train = (task.scenarios(split) for split in ("test", "train"))
    assert len(test) == 400 and not {*map(scenario_key, test)} & {*map(scenario_key, train)}
    assert 190 <= [task.opener(scenario) for scenario in test].count("a") <= 210
    deals = [record for record in dialogue_records(corpus, "validation") if "chosen" in record]
    read = [
        (
            deal_in([turn["text"] for turn in r["turns"]], tuple(r["scenario"]["counts"])),
            r["chosen"][r["turns"][0]["speaker"]],
        )
        for r in deals
    ]
    right = [choice_of(said) == chosen for said, chosen in read if said]
    assert len(right) > len(deals) / 3 and np.mean(right) > 0.97
