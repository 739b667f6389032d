import asyncio
import math
import re

import pytest

import rejoinder
from rejoinder import Context, RejoinderError, Term, TrainSettings
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.rewards.base import Resources
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.rewards.mixture import Mixture

VOCABULARY = WordVocabulary(["red"])
RESOURCES = Resources(VOCABULARY, 2)
HISTORIES = [["Hi.", "Hello!", "Any plans?"], ["Well?"]]


def scores(reward, replies=("Not yet.", "red red red red")):
    mixture = Mixture(parse_terms(reward if isinstance(reward, str) else Term("f", 1, reward)), RESOURCES)
    (values,) = mixture(Context.of(HISTORIES, VOCABULARY), VOCABULARY.encode(replies)).terms.values()
    return [None if math.isnan(value) else value for value in values.tolist()]


def test_a_conversational_function_gets_what_trl_passes():
    seen = {}

    def reward(prompts, completions, **kwargs):
        seen.update(kwargs, prompts=prompts, completions=completions)
        kwargs["log_metric"]("name", 1.0), kwargs["log_extra"]("column", [1, 2])
        return [len(completion[0]["content"]) for completion in completions]

    assert scores(reward) == [8, 15]
    roles = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant", "user"], HISTORIES[0], strict=True)
    ]
    assert seen["prompts"] == [roles, [{"role": "user", "content": "Well?"}]]
    assert seen["completions"][0] == [{"role": "assistant", "content": "Not yet."}]
    assert [len(ids) for ids in seen["completion_ids"]] == [4, 5]  # with the end token, as in TRL


def test_each_function_gets_the_form_that_it_was_written_for():
    def text_of(messages):
        return messages[-1]["content"]

    def forgiving(completions, **kwargs):
        try:
            return [len(completion[0]["content"]) for completion in completions]
        except TypeError:
            return [0] * len(completions)

    assert scores(lambda completions, **kwargs: [len(text) for text in completions]) == [8, 15]
    assert scores(lambda prompts, completions: [len(re.findall("\n", text)) for text in prompts]) == [3, 1]
    assert scores(lambda completions, **kwargs: [len(text_of(each)) for each in completions]) == [8, 15]
    assert scores(forgiving) == [8, 15]


def test_options_reach_the_function_and_limit_its_batches(tmp_path):
    (tmp_path / "f.py").write_text(
        "def f(completions, bonus, **kwargs):\n"
        "    return [bonus + 10 * len(completions) + len(c) for c in completions]"
    )
    assert scores(f"{tmp_path}/f.py:f(bonus=100, batch=1, conversational=true)") == [111, 111]
    with pytest.raises(
        RejoinderError, match=r"missing a required argument: 'bonus'\. A dialogue has no columns"
    ):
        scores(f"{tmp_path}/f.py:f")


def test_an_async_function_keeps_its_loop_and_may_abstain():
    loops = set()

    async def reward(completions, **kwargs):
        loops.add(asyncio.get_running_loop())
        return [None, 2.0]

    async def within_a_notebook():
        return scores(reward)

    assert scores(reward) == asyncio.run(within_a_notebook()) == [None, 2]
    assert len(loops) == 1
    assert scores(lambda completions: [1, math.nan]) == [1, None]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda completions: [1.0], "one score for each of 2 completions"),
        (lambda completions: [1, "2"], "returned '2', which is not a number, for the reply 'red red"),
        (lambda completions: [1 / ("red" in text) for text in completions], "ZeroDivisionError.*'Not yet.'"),
    ],
)
def test_a_fault_is_named(function, words):
    with pytest.raises(RejoinderError, match=words):
        scores(function)


def test_the_trainer_state_follows_training(hred, tmp_path, monkeypatch):
    monkeypatch.setattr("rejoinder.jobs.train.REFERENCES", 20)
    seen = []

    def reward(completions, trainer_state, **kwargs):
        seen.append((trainer_state.global_step, trainer_state.max_steps))
        return list(map(len, completions))

    rejoinder.train(hred, tmp_path / "out", TrainSettings(steps=2, prompts=2), rewards=Term("f", 1, reward))
    assert sorted(set(seen)) == [(0, 2), (1, 2), (2, 2)]


def test_trls_own_rewards_run_and_pass_the_check():
    pytest.importorskip("trl")
    thinking = ["<think>Hm.</think> Yes.", "Yes."]
    assert scores("trl.rewards:think_format_reward", thinking) == [1, 0]
    repeating = "trl.rewards:get_repetition_penalty_reward(ngram_size=2)"
    assert scores(repeating) == [0, -0.5]
    assert rejoinder.check_reward(repeating)["lowest"] < -0.9
