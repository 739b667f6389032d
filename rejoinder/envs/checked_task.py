"""A task held to its contract: whatever it raises or gets wrong becomes an error that names the place."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from itertools import islice
from typing import Any, get_args

import numpy as np

from rejoinder.envs.task import Outcome, Task, Turn
from rejoinder.errors import RejoinderError, unknown
from rejoinder.rewards.mixture import MOST_SCORE
from rejoinder.runtime.plugins import FAULTS, describe
from rejoinder.runtime.terminal import log
from rejoinder.settings.train import StopRule

MOST_ROLES, MOST_TURNS, MOST_SCENARIOS, MOST_CHOICES = 16, 200, 1_000_000, 1000


class CheckedTask:
    def __init__(self, task: Task, name: str, fingerprint: str | None = None) -> None:
        """`fingerprint` changes with the task's code and data."""
        self.task, self.name, self.fingerprint = task, name, fingerprint
        roles = getattr(task, "roles", None)
        named = isinstance(roles, list | tuple) and all(
            isinstance(role, str) and role.strip() for role in roles
        )
        if not (named and roles and 2 <= len(set(roles)) == len(roles) <= MOST_ROLES):
            raise self.fault(
                f"must have `roles`, a tuple of 2 to {MOST_ROLES} different names, not {roles!r:.80}"
            )
        if not (isinstance(task.max_turns, int) and 1 <= task.max_turns <= MOST_TURNS):
            raise self.fault(f"has max_turns = {task.max_turns!r:.80}; it must be from 1 to {MOST_TURNS}")
        if task.stop not in get_args(StopRule):
            raise self.fault(
                f"has stop = {task.stop!r:.80}; it must be one of {', '.join(get_args(StopRule))}"
            )
        if not (isinstance(task.temperature, int | float) and 0.001 <= task.temperature <= 1000):
            raise self.fault(f"has temperature = {task.temperature!r:.80}; it must be from 0.001 to 1000")
        self.roles: tuple[str, ...] = tuple(roles)
        self.max_turns, self.stop, self.temperature = task.max_turns, task.stop, task.temperature
        self.scenarios, self._by_brief = cache(self._scenarios), cache(self._training_briefs)

    def fault(self, what: str, scenario: Any = ...) -> RejoinderError:
        place = "" if scenario is ... else f", in the scenario {json.dumps(scenario, default=repr):.200}"
        return RejoinderError(f"The task {self.name} {what}{place}.")

    def _ask(self, method: str, scenario: Any, *arguments: Any) -> Any:
        try:
            return getattr(self.task, method)(scenario, *arguments)
        except FAULTS as error:
            raise self.fault(f"raised {describe(error)} in {method}()", scenario) from error

    def role(self, name: str | None) -> str:
        """By default, the first."""
        found = [role for role in self.roles if name is None or role.casefold() == name.strip().casefold()]
        if not found:
            raise unknown(f"role of {self.name}:", str(name), self.roles)
        return name if name in self.roles else found[0]

    def _listed(self, method: str, *arguments: Any) -> list[Any]:
        """Scenarios, as they would read back from a file."""
        call = f"{method}({', '.join(f'{argument!r:.80}' for argument in arguments)})"
        try:
            given = getattr(self.task, method)(*arguments)
            usable = isinstance(given, Iterable) and not isinstance(given, str | Mapping | set | frozenset)
            found = list(islice(given, MOST_SCENARIOS + 1)) if usable else []
        except FAULTS as error:
            raise self.fault(f"raised {describe(error)} in {call}") from error
        if not usable or len(found) > MOST_SCENARIOS:
            raise self.fault(
                f"must return a list of at most {MOST_SCENARIOS:,} from {call}, not {given!r:.80}"
            )
        try:
            return json.loads(json.dumps(found, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise self.fault(f"returned something other than JSON data from {call}: {error}") from None

    def _scenarios(self, split: str) -> list[Any]:
        if not (found := self._listed("scenarios", split)):
            raise self.fault(f"has no {split} scenarios")
        return found

    def brief(self, scenario: Any, role: str) -> str:
        if not isinstance(brief := self._ask("brief", scenario, role), str):
            raise self.fault(f"returned {brief!r:.80} from brief() for {role}, which is not a text", scenario)
        return brief

    def opener(self, scenario: Any) -> str:
        if not isinstance(role := self._ask("opener", scenario), str) or role not in self.roles:
            raise self.fault(f"returned {role!r:.80} from opener(), which is none of its roles", scenario)
        return role

    def finished(self, scenario: Any, turns: Sequence[Turn]) -> bool:
        # A match or a count will do, as anywhere in Python, but "no" must not pass for true.
        if isinstance(answer := self._ask("finished", scenario, list(turns)), str | Outcome) and answer:
            raise self.fault(f"returned {answer!r:.80} from finished(), not True or False", scenario)
        return bool(answer)

    def choices(self, scenario: Any, role: str) -> tuple[str, ...]:
        choices = self._ask("choices", scenario, role) or ()
        if not (isinstance(choices, list | tuple) and len(choices) <= MOST_CHOICES and _are_texts(choices)):
            wanted = f"a list of at most {MOST_CHOICES:,} texts, none of them empty"
            raise self.fault(f"returned {choices!r:.80} from choices() for {role}, not {wanted}", scenario)
        return tuple(choices)

    def outcome(self, scenario: Any, turns: Sequence[Turn], chosen: Mapping[str, str]) -> Outcome:
        outcome = self._ask("outcome", scenario, list(turns), dict(chosen))
        if not (
            isinstance(outcome, Outcome)
            and isinstance(outcome.rewards, Mapping)
            and isinstance(outcome.figures, Mapping)
        ):
            wanted = "Outcome(rewards={role: number}, figures={name: number})"
            raise self.fault(f"returned {outcome!r:.80} from outcome(), not {wanted}", scenario)
        if outcome.rewards.keys() != set(self.roles):
            given, roles = list(outcome.rewards), ", ".join(self.roles)
            raise self.fault(f"gave rewards to {given!r:.80}, and not to each of {roles}", scenario)
        rewards = {
            role: self._number(outcome.rewards[role], f"the reward of {role}", scenario)
            for role in self.roles
        }
        figures = {
            str(name): self._number(value, f"the figure {name}", scenario)
            for name, value in outcome.figures.items()
            if value is not None
        }
        return Outcome(rewards, figures)

    def _number(self, value: Any, what: str, scenario: Any) -> float:
        if getattr(value, "shape", None) == () and not isinstance(value, np.str_):
            value = value.item()
        if not (isinstance(value, int | float) and abs(value) <= MOST_SCORE):
            raise self.fault(
                f"gave {value!r:.80} as {what}, not a number within {MOST_SCORE:g} of 0", scenario
            )
        return int(value) if isinstance(value, int) else float(value)

    def possible(self, role: str, brief: str) -> list[Any]:
        if found := self._listed("possible", role, brief):
            return found
        known = self._by_brief(role)
        if brief not in known:
            _warn_once(self.name)
            known[brief] = known[get_close_matches(brief, list(known), 1, 0)[0]]
        return known[brief]

    def _training_briefs(self, role: str) -> dict[str, list[Any]]:
        known = defaultdict(list)
        for scenario in self.scenarios("train"):
            known[self.brief(scenario, role)].append(scenario)
        return dict(known)


def _are_texts(choices: Sequence[Any]) -> bool:
    return all(isinstance(choice, str) and choice.strip() for choice in choices)


@cache
def _warn_once(name: str) -> None:
    log.warning(
        "Some briefs are in no training scenario of %s, so look-ahead imagines the most similar one. The "
        "task's possible() can do better.",
        name,
    )
