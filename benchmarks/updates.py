"""Whole policy updates, as the shipped recipes set them, against the textbook.

The learning rate is made negligible, which changes no cost and keeps reply lengths where they were set. An
untrained model's greedy replies never end, so both sides cut them off at the corpus's mean length; and its
dialogues run dry at once, so before each update both are handed real ones to continue.
"""

from collections import defaultdict
from functools import cache
from typing import Any

import torch

from benchmarks.baseline import padded
from benchmarks.baseline_update import TextbookUpdate
from benchmarks.peers import in_each_precision, textbook
from benchmarks.report import DEFAULTS
from benchmarks.workload import Workload, untrained_resources
from rejoinder.corpora.utterances import Utterances
from rejoinder.envs.prompts import CorpusPrompts
from rejoinder.jobs.environments import build_env
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.rewards.coherence import BANK
from rejoinder.rewards.mixture import Mixture
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer


def trainer(load: Workload, recipe: str) -> PolicyGradientTrainer:
    shape, settings = load.recipe(recipe)
    settings = settings.changed(
        learning_rate=1e-9,
        max_tokens=settings.max_tokens or shape.max_tokens,
        prompts=load.scaled(settings.prompts),
        supervised_tokens=load.scaled(settings.supervised_tokens),
    )
    policy = load.policy(shape.changed(max_tokens=round(load.mean_length)), load.prior(settings.decoding))
    resources = untrained_resources(load, policy)
    terms = [t for t in parse_terms(settings.reward) if policy.labels or "labels" not in t.reward.needs]
    forward, (validation, turns) = resources.frozen["forward"], load.data.held_out
    prompts = CorpusPrompts(load.train, load.train.replies, len(policy.labels), settings.random_labels)
    env = build_env(policy, forward.policy, Mixture(terms, resources), prompts, settings)
    return PolicyGradientTrainer(
        policy, env, load.train, validation.batch(turns), settings, reference=forward
    )


def policy_update(load: Workload) -> None:
    ours = trainer(load, "self-play")
    settings, env, lengths = ours.settings, ours.env, defaultdict(list)
    model = textbook(load, ours.policy.shape, load.prior(settings.decoding))
    bank = load.histories(load.prompts(BANK, 0).context)
    baseline = TextbookUpdate(model, settings, env.mixture, word_ids(load), bank)
    own = max(1, round(settings.prompts * settings.own_prompts))

    @cache
    def inputs(step: int) -> tuple[Any, ...]:
        context, real = load.prompts(settings.prompts, step).context, ours.batches.batch(step)[0]
        histories = load.histories(context)
        supervised = model.collate(load.histories(real.context)), padded(load.ids(real.replies), load.device)
        return context[:own].asking(-1), histories[:own], histories[own:], supervised

    def update(step: int) -> float:
        env.prompts.going = inputs(step)[0]
        ours.update(step)
        lengths["ours"] += env.conversation.spoken[0].replies.lengths.tolist()
        return 1

    def theirs(step: int) -> float:
        lengths["textbook"] += map(len, baseline(*inputs(step)[1:], ours.policy.max_tokens))
        return 1

    timings = load.clock.race({"ours": update, "textbook": in_each_precision(load, model, theirs)}, inputs)
    case = f"The self-play recipe: {settings.prompts} prompts, {settings.samples} samples each"
    load.report.timings(case, "updates", timings)
    load.lengths(lengths)
    name = f"A policy update, over the textbook {type(model.decoder).__name__}"
    load.report.ratio(DEFAULTS, name, *timings.values(), 2)


def word_ids(load: Workload) -> set[int]:
    """The ids that are not punctuation."""
    ids = torch.arange(len(load.data.vocabulary))
    mask = load.data.vocabulary.word_mask(Utterances(ids[None], torch.tensor([len(ids)])))
    return set(ids[mask[0]].tolist())
