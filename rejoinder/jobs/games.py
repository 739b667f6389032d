"""Opening a task, seating a model and its partner, and playing games without training."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

from rejoinder.agents.partners import Partner, PolicyPartner
from rejoinder.corpora.context import ABSENT
from rejoinder.corpora.encoded import open_corpus
from rejoinder.envs.checked_task import CheckedTask
from rejoinder.envs.games import Game, Games, Players
from rejoinder.envs.look_ahead import LookAhead
from rejoinder.envs.task import Task
from rejoinder.envs.tasks.negotiation import Negotiation
from rejoinder.errors import RejoinderError, unknown
from rejoinder.evaluation.dialogues import add_turn_rewards
from rejoinder.jobs.partners import Speaker, speaker_for
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.fingerprints import file_fingerprint, value_fingerprint
from rejoinder.runtime.plugins import FAULTS, describe, load_object
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import Decoding, DecodingOptions, options_of
from rejoinder.settings.play import PlaySettings
from rejoinder.storage.model import Model
from rejoinder.storage.provenance import ModelCorpus

TaskSource = str | Task | type[Task]
GAMES_AT_ONCE = 512


def open_task(task: TaskSource, source: ModelCorpus | None = None) -> CheckedTask:
    """Negotiation takes its scenarios from the corpus of `source`, if that is one of negotiations."""
    if task == "negotiation":
        corpus = source.corpus if source and source.is_named else None
        if not (corpus and Negotiation.is_in(corpus)):
            corpus = open_corpus("bargains", CorpusSettings())
        return CheckedTask(Negotiation(corpus), "negotiation", corpus.fingerprint)
    if isinstance(task, str) and ":" not in task:
        raise RejoinderError(f"{unknown('task', task, ['negotiation'])} Name your own as file.py:Class.")
    given: Any = load_object(task) if isinstance(task, str) else task
    kind = given if isinstance(given, type) else type(given)
    if not issubclass(kind, Task):
        raise RejoinderError(f"The task {task} must be a subclass of rejoinder.Task.")
    try:
        made = given() if given is kind else given
    except FAULTS as error:
        raise RejoinderError(f"The task {kind.__name__} cannot be made: {describe(error)}.") from error
    return CheckedTask(
        made, kind.__name__, file_fingerprint(kind) if isinstance(task, str) else value_fingerprint(made)
    )


def decoding_for(task: CheckedTask, options: DecodingOptions) -> Decoding:
    """Sampling is at the task's temperature, unless `options` give one."""
    given = options_of(options)
    return Decoding.of(
        ({"temperature": task.temperature} if given.get("decode", "sample") == "sample" else {}) | given
    )


def seated(
    task: CheckedTask,
    model: Model,
    partner: Speaker | None,
    settings: PlaySettings,
    decoding: Decoding,
    prompt: str | None = None,
) -> Players:
    """`model` in its role, and `partner`, or else `model` again, in the others."""
    role, own = task.role(settings.role), PolicyPartner(model.policy, decoding)
    if decoding.rerank or (settings.look_ahead and decoding.decode != "sample"):
        raise RejoinderError("A task is played without --rerank, and --look-ahead needs --decode sample.")
    players: dict[str, Partner] = dict.fromkeys(
        task.roles, own if partner is None else speaker_for(partner, decoding, prompt=prompt)
    )
    players[role] = own
    if settings.look_ahead:
        imagined = PolicyPartner(model.supervised(), decoding)
        players[role] = LookAhead(task, role, own, imagined, settings.look_ahead, settings.playouts)
    return players


def evenly(scenarios: Sequence[Any], count: int, seed: int) -> Iterator[int]:
    """`count` indices that go round the scenarios in a random order."""
    return islice(cycle(random_for(seed, "scenarios").permutation(len(scenarios)).tolist()), count)


def play(
    task: CheckedTask,
    scenarios: Sequence[Any],
    model: Model,
    players: Mapping[str, Partner],
    name: tuple[int, ...],
    precision: str = "auto",
    mixture: Mixture | None = None,
) -> list[Game]:
    """One batch, whose randomness `name` decides. `mixture` scores each turn."""
    with mixed_precision(model.policy.device, precision):
        games = Games(task, scenarios, model.vocabulary, model.policy.device)
        records = games.played(players, random_for(*name, "games"))
        if mixture is None:
            return records
        for spoken in games.spoken:
            rows = zip(spoken.rows.tolist(), spoken.context.turn.tolist(), strict=True)
            add_turn_rewards(
                [records[row]["turns"][turn] for row, turn in rows],
                mixture(spoken.context.asking(ABSENT), spoken.replies),
            )
    return records
