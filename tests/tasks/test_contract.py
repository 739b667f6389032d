"""A task that breaks its contract is named, with the method and the scenario."""

import random
import sys

import numpy as np
import pytest
from toy_tasks import Signal

import rejoinder
from rejoinder import Outcome, RejoinderError


def broken(**members):
    return type("Broken", (Signal,), members)


def rewarding(rewards, figures=None):
    return {"outcome": lambda *_: Outcome(rewards, figures or {})}


BREACHES = [
    ({"roles": "ab"}, "must have `roles`"),
    ({"roles": ("a", "a")}, "different names"),
    ({"max_turns": 10**6}, "from 1 to 200"),
    ({"stop": True}, "stop = True"),
    ({"temperature": 0}, "temperature = 0"),
    ({"scenarios": lambda self, split: []}, "has no train scenarios"),
    ({"scenarios": lambda self, split: None}, "must return a list"),
    ({"scenarios": lambda self, split: iter(int, 1)}, "at most 1,000,000"),
    ({"scenarios": lambda self, split: [{1, 2}]}, "other than JSON data"),
    ({"scenarios": lambda self, split: {"train": [1]}[split]}, r"raised KeyError.*scenarios\('validation'\)"),
    ({"brief": lambda *_: None}, r'returned None from brief\(\) for sender.*scenario {"colour"'),
    ({"brief": lambda *_: sys.exit(0)}, r"raised SystemExit.*test_contract.py, line \d+\) in brief"),
    ({"opener": lambda *_: "judge"}, "none of its roles"),
    ({"finished": lambda self, scenario, turns: turns[9]}, r"raised IndexError.*in finished\(\)"),
    ({"finished": lambda *_: "no"}, r"returned 'no' from finished\(\)"),
    ({"choices": lambda *_: "red"}, r"from choices\(\) for sender"),
    ({"choices": lambda *_: ["red", " "]}, "none of them empty"),
    ({"outcome": lambda *_: {"sender": 1}}, r"not Outcome\("),
    (rewarding({"sender": 1}), "not to each of sender, receiver"),
    (rewarding({"sender": float("nan"), "receiver": 0}), "gave nan as the reward of sender"),
    (rewarding({"sender": "1", "receiver": 0}), "gave '1' as the reward of sender"),
    (rewarding({"sender": 1, "receiver": 0}, {"sold": "yes"}), "as the figure sold"),
]
ONLY_THE_CHECKER_SEES = [
    ({"scenarios": lambda self, split: [{"colour": "red"}]}, "in both train and validation"),
    ({"scenarios": lambda self, split: [random.random()]}, "other train scenarios when asked again"),
    ({"brief": lambda *_: str(random.random())}, r"answers brief\(\) differently"),
    (
        {"finished": lambda self, scenario, turns: scenario.update(turns=len(turns))},
        r"changes its scenario in finished\(\)",
    ),
]


@pytest.mark.parametrize(("members", "message"), BREACHES + ONLY_THE_CHECKER_SEES)
def test_the_checker_names_each_breach(members, message):
    with pytest.raises(RejoinderError, match=f"The task Broken.*{message}"):
        rejoinder.check_task(broken(**members))


@pytest.mark.parametrize(("members", "message"), BREACHES[10:])
def test_training_stops_at_a_breach_and_leaves_no_model(members, message, bargainer, tmp_path):
    with pytest.raises(RejoinderError, match=f"The task Broken.*{message}"):
        rejoinder.train(
            bargainer, tmp_path / "m", rejoinder.TrainSettings(steps=1, prompts=2), task=broken(**members)
        )
    assert not (tmp_path / "m" / "model.json").exists()


def test_numpys_numbers_and_truth_values_are_numbers():
    found = rejoinder.check_task(
        broken(**rewarding({"sender": np.float32(2), "receiver": np.True_}, {"a": None, "b": np.int64(1)}))
    )
    assert found["rewards"] == {"sender": [2, 2], "receiver": [1, 1]} and found["figures"] == ["b"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("negociation", "Did you mean 'negotiation'"),
        ("toy_tasks:COLOURS", "subclass of rejoinder.Task"),
        ("rejoinder:Task", "cannot be made.*abstract"),
    ],
)
def test_what_is_no_task_is_refused(cli, name, message):
    result = cli("tasks", "--check", name)
    assert result.status == 1
    with pytest.raises(RejoinderError, match=message):
        rejoinder.check_task(name)


def test_the_command_lists_and_checks(cli):
    assert "books, hats and balls" in cli("tasks").out
    assert "Signal passes. Its scenarios are 3 train" in cli("tasks", "--check", "toy_tasks:Signal").out
