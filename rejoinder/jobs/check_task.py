"""A checker for people who write tasks: it plays ordinary and awkward games, and asks everything twice."""

import json
from collections.abc import Callable
from copy import deepcopy
from itertools import combinations
from typing import Any

import numpy as np

from rejoinder.corpora.dialogue import SPLITS
from rejoinder.envs.checked_task import CheckedTask
from rejoinder.envs.task import Outcome, Turn
from rejoinder.jobs.check_reward import AWKWARD
from rejoinder.jobs.games import TaskSource, evenly, open_task
from rejoinder.runtime.arguments import checks_arguments
from rejoinder.runtime.seeds import random_for

GAMES = 40
"""Of each split."""
ORDINARY = ("Hello.", "Yes.", "No, thank you.", "What do you mean?", "I would like 2 of them for $3.50.")


@checks_arguments
def check_task(task: TaskSource) -> dict[str, Any]:
    """Raises `RejoinderError` at the first breach. Otherwise returns what it saw.

    `task` is a `Task`, its class, or a name as on the command line.
    """
    game, again, random = open_task(task), open_task(task), random_for("check")
    splits = {split: game.scenarios(split) for split in SPLITS}
    for split in (split for split in SPLITS if again.scenarios(split) != splits[split]):
        raise game.fault(f"gives other {split} scenarios when asked again. Seed whatever draws them")
    keys = {split: {json.dumps(each, sort_keys=True) for each in splits[split]} for split in SPLITS}
    for first, second in combinations(SPLITS, 2):
        if both := keys[first] & keys[second]:
            raise game.fault(
                f"has {len(both):,} scenarios in both {first} and {second}, such as {min(both):.200}"
            )
    outcomes = [
        _played(game, scenarios[at], random)
        for scenarios in splits.values()
        for at in evenly(scenarios, GAMES, 0)
    ]
    return {
        "name": game.name,
        "scenarios": {split: len(scenarios) for split, scenarios in splits.items()},
        "games": len(outcomes),
        "rewards": {
            role: [pick(each.rewards[role] for each in outcomes) for pick in (min, max)]
            for role in game.roles
        },
        "figures": list(dict.fromkeys(name for each in outcomes for name in each.figures)),
    }


def _played(task: CheckedTask, original: Any, random: np.random.Generator) -> Outcome:
    scenario = deepcopy(original)

    def ask(method: Callable[..., Any], *arguments: Any) -> Any:
        first = method(scenario, *arguments)
        if scenario != original:
            raise task.fault(
                f"changes its scenario in {method.__name__}(). It should work on a copy", original
            )
        if (second := method(scenario, *arguments)) != first:
            raise task.fault(
                f"answers {method.__name__}() differently when asked again: "
                f"{first!r:.80}, then {second!r:.80}",
                original,
            )
        return first

    # A model may well recite its brief.
    texts = [*ORDINARY, *AWKWARD, *(ask(task.brief, role) for role in task.roles)]
    opener, turns = task.roles.index(ask(task.opener)), list[Turn]()
    while len(turns) < task.max_turns and not (turns and ask(task.finished, turns)):
        turns.append(
            Turn(task.roles[(opener + len(turns)) % len(task.roles)], texts[random.integers(len(texts))])
        )
    offered = {role: ask(task.choices, role) for role in task.roles}
    return ask(
        task.outcome, turns, {role: own[random.integers(len(own))] for role, own in offered.items() if own}
    )
