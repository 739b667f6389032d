"""Environments assembled from a model, a mixture and prompts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rejoinder.agents.partners import PolicyPartner, script_of
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.files import read_lines
from rejoinder.envs.base import BatchedEnv
from rejoinder.envs.dialogue import DialogueEnv
from rejoinder.envs.game_env import GameEnv, Scenarios
from rejoinder.envs.prompts import CorpusPrompts, Openers, OwnPrompts, Prompts
from rejoinder.envs.single import SingleEnv
from rejoinder.envs.tokens import TokenEnv
from rejoinder.errors import RejoinderError, unknown
from rejoinder.jobs.games import TaskSource, open_task
from rejoinder.jobs.partners import PartnerSource, Speaker, open_partner, speaker_for
from rejoinder.rewards.catalogue import Rewards, is_built_in, parse_terms
from rejoinder.rewards.mixture import Mixture
from rejoinder.rewards.outcome import OutcomeReward
from rejoinder.runtime.arguments import checks_arguments, listed
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.mixtures import build_mixture
from rejoinder.storage.model import Model, ModelSource, open_model
from rejoinder.storage.provenance import CorpusSource, ModelCorpus

RANKED_OPENERS = 20_000
ENV_OPTIONS = (
    *("max_tokens", "turns", "stop", "acts", "standardise", "partner_prompt"),
    *("random_labels", "prompts_file", "openers_kept", "own_prompts", "role"),
)
"""The settings of `train` that shape the environment, and not the trainer."""


def read_openers(file: str, model: Model) -> Openers:
    if not (lines := read_lines(Path(file).expanduser())):
        raise RejoinderError(f"{file} is empty; it should hold one turn a line.")
    return Openers(model.vocabulary.encode(lines, model.policy.device), len(model.labels))


def corpus_prompts(source: ModelCorpus, settings: TrainSettings) -> CorpusPrompts:
    train = source.data.split("train")
    turns = train.replies
    if settings.openers_kept < 1:
        turns = _least_dull(
            train, build_mixture(parse_terms("ease-of-answering"), source), settings.openers_kept
        )
    return CorpusPrompts(train, turns, len(source.model.labels), settings.random_labels)


def _least_dull(train: Examples, ease: Mixture, share: float) -> np.ndarray:
    """Opener filtering (Li et al. 2016): the prompts whose last turn is least likely to draw a dull reply."""
    turns, scores = train.at_most(train.replies, RANKED_OPENERS), []
    with mixed_precision(train.device):
        for part in train.in_batches(turns - 1, 8192):
            said = train.utterances(part)
            scores += ease(Context.after(said), said).total.tolist()
    return np.sort(turns[np.argsort(scores)[-max(1, round(share * len(turns))) :]])


def with_outcome(settings: TrainSettings, rewards: Rewards = ()) -> TrainSettings:
    """A task pays its outcome at weight 1, unless the mixture gives that another."""
    named = (
        spec for spec in (*settings.reward, *listed(rewards)) if isinstance(spec, str) and is_built_in(spec)
    )
    if any(term.reward == OutcomeReward() for term in parse_terms([*named])):
        return settings
    return settings.changed(reward=("outcome", *settings.reward))


def build_env(
    policy: Policy,
    supervised: Policy,
    mixture: Mixture,
    given: CorpusPrompts | Openers | Scenarios,
    settings: TrainSettings,
    partners: Sequence[Speaker] = (),
    past_selves: Sequence[Policy] = (),
) -> BatchedEnv:
    """The `supervised` policy chooses the labels, or `policy` could learn to ask itself for easy ones."""
    sizes = (settings.prompts, settings.max_tokens or policy.max_tokens, settings.samples)
    script = script_of(settings.acts, policy.labels)
    label_chooser = PolicyPartner(supervised, script=script) if policy.labels else None
    decoding = (
        Decoding(temperature=given.task.temperature, max_tokens=settings.max_tokens)
        if isinstance(given, Scenarios)
        else SAMPLE
    )
    pool = [speaker_for(partner, decoding, prompt=settings.partner_prompt) for partner in partners]
    pool += [PolicyPartner(past, decoding) for past in past_selves]
    if isinstance(given, Scenarios):
        roles = [given.task.role(settings.role)] if pool else given.task.roles
        return GameEnv(mixture, given, *sizes, roles, PolicyPartner(policy), pool, label_chooser)
    prompts: Prompts = OwnPrompts(policy, given, settings.own_prompts) if settings.own_prompts else given
    if settings.env == "token":
        return TokenEnv(mixture, prompts, *sizes, policy.labels)
    rules = (settings.turns, settings.stop)
    return DialogueEnv(
        mixture, prompts, *sizes, policy.labels, *rules, pool, label_chooser, scripted=bool(script)
    )


def past_selves_of(model: Model, settings: TrainSettings, partnered: bool) -> list[Policy]:
    """Frozen copies of the model for the pool. A learner that has one side, and no partner, meets one."""
    sided = settings.role or (model.card.role and not settings.task)
    return [
        model.policy.frozen()
        for _ in range(settings.past_selves or bool(sided and settings.takes_turns and not partnered))
    ]


@checks_arguments
def make(
    env: str,
    model: ModelSource,
    reward: Rewards | None = None,
    partner: PartnerSource | Sequence[PartnerSource] | None = None,
    corpus: CorpusSource | None = None,
    device: str | torch.device = "cpu",
    render_mode: str | None = None,
    task: TaskSource | None = None,
    **options: Any,
) -> SingleEnv:
    """What `gymnasium.make` calls. The reward is by default a task's outcome, or else the length."""
    if (partner is not None or task is not None) and env != "dialogue":
        raise RejoinderError("Only the dialogue environment takes a partner or a task.")
    for name in options.keys() - set(ENV_OPTIONS):
        raise unknown("option of the environment", name, ENV_OPTIONS)
    given = [] if partner is None else listed(partner)
    named = {
        "env": env,
        "partner": [each for each in given if isinstance(each, str)],
        "task": task and str(task),
    }
    model, settings = open_model(model, device), TrainSettings.of(options | named)
    settings.refuse_idle(options, labelled=bool(model.labels))
    paid = with_outcome(settings, reward or ()).reward
    settings = replace(settings, prompts=1, samples=1, random_labels=options.get("random_labels", 0.0))
    source = ModelCorpus(model, corpus, role=None if task else settings.role)
    prompts: CorpusPrompts | Openers | Scenarios
    if task:
        prompts = Scenarios(open_task(task, source), model.vocabulary, model.policy.device)
        reward = [*paid, *listed(reward or ())]
    elif settings.prompts_file:
        prompts = read_openers(settings.prompts_file, model)
    else:
        prompts = corpus_prompts(source, settings)
    terms = parse_terms("length" if reward is None else reward, settings.standardise)
    own = None if isinstance(prompts, CorpusPrompts) else prompts
    mixture = build_mixture(terms, source, floor=env == "dialogue" and not task, prompts=own)
    pool, past = (
        [open_partner(each, model.policy.device) for each in given],
        past_selves_of(model, settings, bool(given)),
    )
    return SingleEnv(
        build_env(model.policy, model.supervised(), mixture, prompts, settings, pool, past), render_mode
    )


# Gymnasium reads the render modes off the entry point.
vars(make)["metadata"] = SingleEnv.metadata
