import math
import random
from types import SimpleNamespace

import pytest
import torch
from toys import WORDS, text_mixture

from rejoinder import Partial, RejoinderError, Reward, Term, TextReward, check_reward
from rejoinder.corpora.context import Context
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.rewards.catalogue import is_built_in, parse_term, parse_terms
from rejoinder.rewards.mixture import Mixture

VOCABULARY = WordVocabulary(WORDS)
RESOURCES = SimpleNamespace(vocabulary=VOCABULARY, median_words=2)
BATCH = (
    Context.of([["red"], ["blue", "mauve"], ["gold"]], VOCABULARY),
    VOCABULARY.encode(["red red red", "ochre", "blue ?"]),
)


def test_the_total_is_the_weighted_sum_of_the_terms_that_apply():
    second_turns = Term("late", 10, TextReward(lambda history, reply: 1 if len(history) > 1 else None))
    mixture = Mixture(parse_terms(["length(target=4)=-2", "repetition(n=1)=0", second_turns]), RESOURCES)
    total, terms = mixture(*BATCH)
    assert total.tolist() == [-1.5, 9.5, -0.5]
    assert terms["repetition"].tolist() == pytest.approx([-2 / 3, 0, 0])
    assert terms["late"].isnan().tolist() == [True, False, True]


def test_a_function_sees_the_real_text_of_unknown_words():
    seen = []
    text_mixture(VOCABULARY, spy=lambda history, reply: seen.append((history, reply)))(*BATCH)
    assert seen[1] == (["blue", "mauve"], "ochre")


def test_standardising_fixes_the_scale_once():
    mixture = Mixture(parse_terms(["length(target=4, standardise=true)=3"]), RESOURCES)
    mixture.calibrate(*BATCH)
    total = mixture(*BATCH).total
    assert (total.mean().item(), total.std().item()) == pytest.approx((0, 3), abs=1e-5)
    assert mixture(BATCH[0][:1], BATCH[1][:1]).total[0] == total[0]


def test_the_floor_is_the_worst_case_of_bounds_or_of_what_was_seen():
    mixture = Mixture(
        parse_terms(
            ["length=-2", "repetition=3", "length=5", Term("own", 1, TextReward(lambda h, r: -len(r)))]
        ),
        RESOURCES,
    )
    assert mixture.floor == -5
    mixture.observe(BATCH[1], BATCH[0].label, mixture(*BATCH).terms)
    assert mixture.floor == -5 - len("Red red red")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda h, r: math.nan if r == "ochre" else 0, "gave nan"),
        (lambda h, r: math.inf if r == "ochre" else 0, "gave inf"),
        (lambda h, r: 1 / (r != "ochre"), r"raised ZeroDivisionError.*test_mixture.py, line"),
        (lambda h, r: "good" if r == "ochre" else 0, "returned 'good', which is not a number"),
    ],
)
def test_a_faulty_reward_is_named_with_the_reply(function, message):
    with pytest.raises(RejoinderError, match=rf"reward mine {message}.*'ochre'"):
        text_mixture(VOCABULARY, mine=function)(*BATCH)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lenght=1", "Did you mean 'length'"),
        ("length(targt=3)", "Did you mean 'length.target'"),
        ("length(target=0)", "length.target = 0"),
        ("length(12)", "Cannot read the options"),
        ("length=heavy", "must be a finite number"),
        ("length=nan", "must be a finite number"),
        ("length(target=3", "Cannot read the reward"),
        ("nowhere.py:f", "There is no file nowhere.py"),
        ("no_such_module:f", "Cannot import no_such_module"),
        ("math:sqrtt", "Did you mean 'sqrt'"),
        ("math:sqrt", r"must be a function \(history, reply\)"),
        ("stock-phrases(file=absent.txt)", "absent.txt"),
    ],
)
def test_a_bad_term_says_what_is_wrong(spec, message):
    with pytest.raises(RejoinderError, match=message):
        parse_term(spec)


def test_a_users_file_gives_functions_with_options_and_classes(tmp_path):
    folder = tmp_path / "my rewards (new)"
    folder.mkdir()
    (folder / "mine.py").write_text(
        "from rejoinder import Reward\n"
        "def has(history, reply, word='x'):\n    return word in reply\n"
        "class Tokens(Reward):\n    def __call__(self, context, replies):\n        return replies.lengths\n"
    )
    specs = [f"{folder}/mine.py:has(word=red)=0.5", f"{folder}/mine.py:Tokens=-1"]
    assert Mixture(parse_terms(specs), RESOURCES)(*BATCH).total.tolist() == [-3.5, -2, -3]
    assert [is_built_in(spec) for spec in (*specs, "length(target=2)=1", "stock-phrases(file=a)")] == [
        False,
        False,
        True,
        False,
    ]


class BatchMean(Reward):
    def __call__(self, context, replies):
        return replies.lengths - replies.lengths.float().mean()


class ReadsPadding(Reward):
    def __call__(self, context, replies):
        return (replies.tokens > 0).sum(1)


class TooHigh(Reward):
    bounds = (0.0, 1.0)

    def __call__(self, context, replies):
        return Partial(replies.lengths, replies.lengths > 0)


class OneScore(Reward):
    def __call__(self, context, replies):
        return torch.tensor(1.0)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda history, reply: random.random(), "differently when asked again"),
        (lambda history, reply: 1 / len(reply), "ZeroDivisionError.*for the reply ''"),
        (BatchMean, "differently alone"),
        (ReadsPadding, "reads the padding"),
        (TooHigh(), "outside its bounds"),
        (OneScore, "scores of shape"),
        ("mutual-information", "give a model"),
    ],
)
def test_the_checker_finds_each_breach(reward, message):
    with pytest.raises(RejoinderError, match=message):
        check_reward(reward)


class Fragile(Reward):
    def __init__(self, where, error):
        self.where, self.error = where, error

    def fail(self, here):
        if here == self.where:
            raise self.error

    def prepare(self, resources):
        self.fail("prepare")

    def observe(self, replies, labels):
        self.fail("observe")

    def __call__(self, context, replies):
        self.fail("ochre" in VOCABULARY.texts(replies) and "score")
        return torch.zeros(len(replies))


@pytest.mark.parametrize("error", [KeyError("gone"), SystemExit(0)])
@pytest.mark.parametrize(("where", "ending"), [("prepare", ""), ("observe", ""), ("score", ".*'ochre'")])
def test_a_batched_reward_that_raises_anywhere_is_named(where, ending, error):
    with pytest.raises(RejoinderError, match=f"brittle raised {type(error).__name__}{ending}"):
        mixture = Mixture([Term("brittle", 1, Fragile(where, error))], RESOURCES)
        mixture.observe(BATCH[1], BATCH[0].label, mixture(*BATCH).terms)


def test_weights_and_scores_that_would_overflow_are_refused():
    with pytest.raises(RejoinderError, match="weight of length must be within 1e"):
        Mixture(parse_terms(["length=1e300"]), RESOURCES)
    with pytest.raises(RejoinderError, match=r"huge gave 1e\+25 \(the limit is 1e\+12\), for the reply"):
        text_mixture(VOCABULARY, huge=lambda history, reply: 1e25)(*BATCH)
