"""The share of a policy update that the environment itself takes."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from benchmarks.updates import trainer
from benchmarks.workload import Workload
from rejoinder.agents.partners import PolicyPartner
from rejoinder.envs import prompts
from rejoinder.rewards.mixture import Mixture

UPDATES = 8


class _Ledger:
    """Charges each moment to the innermost of the watched calls that are running."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now, self.accounts, self.since = now, ["outside"], now()
        self.seconds: dict[str, float] = defaultdict(float)

    def _settle(self) -> None:
        now = self.now()
        self.seconds[self.accounts[-1]] += now - self.since
        self.since = now

    def watch(self, account: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **options: Any) -> Any:
            self._settle()
            self.accounts.append(account)
            try:
                return function(*arguments, **options)
            finally:
                self._settle()
                self.accounts.pop()

        return watched


def environment_share(load: Workload) -> None:
    for recipe in ("controllable", "self-play"):
        ours, ledger = trainer(load, recipe), _Ledger(load.clock.now)
        env, count = ours.env, load.scaled(UPDATES)
        watched = [(env, name, name) for name in ("reset", "step", "rollout")]
        watched += [(Mixture, "__call__", "rewards")]
        watched += [(PolicyPartner, name, "prompt generation") for name in ("reply", "choose_labels")]
        with ExitStack() as patches:
            for owner, name, account in watched:
                patches.enter_context(patch.object(owner, name, ledger.watch(account, getattr(owner, name))))
            for step in range(-count // 2, count):
                if step == 0:
                    ledger.seconds.clear()  # the updates so far were the warm-up
                if isinstance(env.prompts, prompts.OwnPrompts):
                    env.prompts.going = load.prompts(env.count, abs(step)).context.asking(-1)
                ledger.watch("decoding and learning", ours.update)(step % count)
        seconds = {name: taken for name, taken in ledger.seconds.items() if name != "outside"}
        parts = ", ".join(f"{name} {1e3 * taken / count:.1f}" for name, taken in seconds.items())
        load.report.note(f"ms an update of the {recipe} recipe: {parts}")
        share = sum(seconds[name] for name in ("reset", "step", "rollout")) / sum(seconds.values())
        load.report.figure(f"{type(env).__name__}'s own share of a {recipe} update", 100 * share, "%", 3)
