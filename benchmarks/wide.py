"""Times every path of ours, without peers, to find costs that grow faster than their work.

    python -m benchmarks.wide --corpus path/to/corpus

Each table has batches of 1 and 1,024 rows, with histories of 2 and of 200 turns. The long ones are made by
reading the corpus as one endless dialogue, so that any corpus has them. Networks are untrained.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import gymnasium
import numpy as np
import torch

import rejoinder
from benchmarks import runner
from benchmarks.commands import commands
from benchmarks.interfaces import pretrained, readers, servers, tasks
from benchmarks.peers import installed
from benchmarks.report import number
from benchmarks.workload import Skipped, Workload, untrained_resources
from rejoinder.agents.decoding import generate
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Batch
from rejoinder.corpora.utterances import END, PAD
from rejoinder.rewards.catalogue import REWARDS, parse_terms
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import GREEDY, SAMPLE, Decoding
from rejoinder.settings.model import CellKind, PolicyKind
from rejoinder.trainers.learner import Learner
from rejoinder.trainers.objectives import likelihood, supervised_losses

ROWS, SHORT, LONG = 1024, 2, 200
APART = 2
"""Turns between the replies of neighbouring rows."""
DECODINGS = {
    "greedy": GREEDY,
    "sample": SAMPLE,
    "temperature 0.7": Decoding(temperature=0.7),
    "0.7, shortlist 2044": Decoding(temperature=0.7, shortlist=2044),
    "top-k 40": Decoding(top_k=40),
    "top-p 0.9": Decoding(top_p=0.9),
    "beam 5": Decoding("beam"),
    "beam 5, reranked": Decoding("beam", rerank=0.5),
}

Case = Callable[[Batch], object]


def _batch(load: Workload, rows: int, turns: int) -> Batch:
    """The replies do not depend on `turns`. Neighbours overlap, as they do in a training batch."""
    train, device = load.train, load.device
    replies = LONG + APART * np.arange(rows)
    used, history = np.unique(replies[:, None] - np.arange(turns, 0, -1), return_inverse=True)
    history = torch.from_numpy(history).view(rows, turns).to(device)
    speakers = (torch.arange(turns, 0, -1, device=device) % 2).expand_as(history)
    replies, used = replies % len(train.turns), used % len(train.turns)
    labels = torch.from_numpy(train.labels[replies]).long().to(device)
    context = Context(train.utterances(used), history, speakers, labels, torch.full_like(labels, turns))
    return Batch(context, train.utterances(replies))


def _table(load: Workload, title: str, cases: Mapping[str, Case]) -> None:
    shapes = [(rows, turns) for rows in (1, load.scaled(ROWS)) for turns in (SHORT, LONG)]
    batches = [_batch(load, *shape) for shape in shapes]
    print(f"  {title + ', ms':<30}" + "".join(f"{f'{rows} x {turns} turns':>18}" for rows, turns in shapes))

    def call(case: Case, batch: Batch) -> None:
        case(Batch(batch.context[:], batch.replies[:]))  # new objects, or a frozen model would remember them

    for name, case in cases.items():
        # A large batch takes seconds, so the last makes do with the warm-up of the one before.
        seconds = [load.clock.seconds(partial(call, case, b), warm=b is not batches[-1]) for b in batches]
        print(f"  {name:<30}" + "".join(f"{number(1e3 * taken):>18}" for taken in seconds), flush=True)
        for (rows, turns), taken in zip(shapes, seconds, strict=True):
            load.report.record("timing", case=f"{title}: {name}", rows=rows, turns=turns, seconds=taken)


def _inference(load: Workload, function: Callable[..., object], *more: Any) -> Case:
    def case(batch: Batch) -> None:
        with torch.no_grad(), mixed_precision(load.device, load.precision):
            function(*more, *batch)

    return case


def rewards(load: Workload) -> None:
    resources = untrained_resources(load, load.policy(load.plan("ncm" if load.data.labels else "hred")[0]))
    per_turn = {name: kind().needs for name, kind in REWARDS.items() if "task" not in kind().needs}
    names = [name for name, needs in per_turn.items() if load.data.labels or "labels" not in needs]
    if missing := [name for name in per_turn if name not in names]:
        load.report.note(f"skipped, for want of labels: {', '.join(missing)}")
    # Together these two should cost little more than the dearer alone, since they share forward passes.
    mixtures = [*names, "mutual-information+coherence"]
    cases = {name: Mixture(parse_terms(name.split("+")), resources) for name in mixtures}
    _table(load, "Scoring", {name: _inference(load, mixture) for name, mixture in cases.items()})


def networks(load: Workload) -> None:
    """Every policy with the default cell, and every cell in HRED."""
    cells = list(get_args(CellKind))
    try:
        installed("sru")
    except Skipped as reason:
        load.report.note(f"sru-package skipped: {reason}")
        cells.remove("sru-package")
    plans = [load.plan(kind) for kind in get_args(PolicyKind) if load.data.labels or kind != "ncm"]
    plans += [load.plan(cell=cell) for cell in cells if cell != plans[0][0].cell]
    updates, scorings = {}, {}

    def update(policy: Policy, learner: Learner, batch: Batch) -> None:
        learner.step(supervised_losses(policy, likelihood, batch, 1.0))

    for shape, schedule in plans:
        name, policy = f"{shape.policy}, {shape.cell}", load.policy(shape).train()
        updates[name] = partial(update, policy, Learner(policy, 1e-4, schedule.optimiser))
        scorings[name] = _inference(load, load.policy(shape).log_probs)
    _table(load, "An update", updates)
    _table(load, "Log-probabilities", scorings)


def decoding(load: Workload) -> None:
    """Replies are cut off at the corpus's mean length, which untrained search would never stop short of."""
    shape = load.plan(max_tokens=round(load.mean_length))[0]

    def write(policy: Policy, how: Decoding, context: Context, _: object) -> None:
        generate(policy, context, how, random_for("wide"), backward)

    cases = {}
    backward = untrained_resources(load, load.policy(shape)).frozen["backward"].policy
    for name, how in DECODINGS.items():
        cases[name] = _inference(load, write, load.policy(shape, load.prior(how)), how)
    _table(load, f"Up to {shape.max_tokens} tokens", cases)


def environments(load: Workload) -> None:
    """The batch-of-one Gymnasium environments, replaying real replies for the length reward."""
    with TemporaryDirectory() as folder:
        model = rejoinder.load_model(load.stored(Path(folder)), load.device)
        make = partial(gymnasium.make, model=model, corpus=load.corpus, device=str(load.device))
        width = model.policy.max_tokens
        said = [[*turn[:-1][: width - 1], END] for turn in load.ids(load.prompts(LONG, 0).replies)]

        def play(env: gymnasium.Env[Any, Any], actions: Sequence[Any]) -> None:
            env.reset()
            for action in actions:
                env.step(action)

        def time(name: str, env: gymnasium.Env[Any, Any], actions: Sequence[Any]) -> None:
            env.reset(seed=0)
            reset, whole = load.clock.seconds(env.reset), load.clock.seconds(partial(play, env, actions))
            load.report.figure(f"{name}: reset", 1e3 * reset, "ms")
            load.report.figure(
                f"{name}: one of {len(actions)} steps", 1e3 * (whole - reset) / len(actions), "ms"
            )

        time("Token-v0", make("rejoinder/Token-v0"), [END + 1] * (round(load.mean_length) - 1) + [END])
        for turns in (LONG // 10, LONG):
            actions = [np.array(turn + [PAD] * (width - len(turn))) for turn in said[:turns]]
            time(
                f"Dialogue-v0, {turns} turns",
                make("rejoinder/Dialogue-v0", turns=turns, stop="none"),
                actions,
            )


def simulation(load: Workload) -> None:
    """Ten times the turns should cost ten times as much."""
    with TemporaryDirectory() as folder:
        model = rejoinder.load_model(load.stored(Path(folder)), load.device)

        def simulate(openers: list[str], turns: int) -> None:
            settings = rejoinder.SimulateSettings(turns=turns, early_stop=False)
            list(rejoinder.simulate(model, None, settings, openers=openers, device=str(load.device)))

        for count in (1, load.scaled(64)):
            openers = load.data.vocabulary.texts(load.prompts(count, 0).replies)
            short = load.clock.seconds(partial(simulate, openers, LONG // 10))
            long = load.clock.seconds(partial(simulate, openers, LONG), warm=False)
            load.report.note(
                f"{count} dialogues: {short:.2f} s for {LONG // 10} turns, {long:.2f} s for {LONG}"
            )
            load.report.figure(f"{LONG} turns over {LONG // 10}, {count} at once", long / short, "times")


SECTIONS = {
    section.__name__: section
    for section in (
        rewards,
        networks,
        decoding,
        environments,
        simulation,
        tasks,
        servers,
        pretrained,
        readers,
        commands,
    )
}


def main(arguments: Sequence[str] | None = None) -> int:
    given = runner.options(__doc__, SECTIONS).parse_args(arguments)
    return runner.run(SECTIONS, given.jobs or list(SECTIONS), given)


if __name__ == "__main__":
    raise SystemExit(main())
