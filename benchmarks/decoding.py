"""Sampling, self-play and Monte Carlo action values against the textbook model."""

from collections import defaultdict
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks.baseline import PAD, Sampling, unpadded
from benchmarks.peers import in_each_precision, textbook
from benchmarks.report import DEFAULTS
from benchmarks.workload import Workload, untrained_resources
from rejoinder.agents.decoding import generate
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.envs.dialogue import DialogueEnv
from rejoinder.rewards.base import Reward
from rejoinder.rewards.mixture import Mixture, Term
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import SAMPLE
from rejoinder.trainers.completions import action_values

SAMPLED = 128
DIALOGUES, TURNS = 64, 6
VALUED, ROLLOUTS = 32, 5


class Tokens(Reward):
    """The reply's length: a reward that costs next to nothing, and whose mean shows the work done."""

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        return replies.lengths.float()


def count_tokens(replies: Tensor) -> Tensor:
    return (replies != PAD).sum(1).float()


def sampling(load: Workload) -> None:
    shape, rows = load.plan()[0], load.scaled(SAMPLED)
    policy, model = load.policy(shape, load.prior()), textbook(load, shape, load.prior())
    prompts = cache(partial(load.prompts, rows))
    batch = cache(lambda step: model.collate(load.histories(prompts(step).context)))
    lengths, random = defaultdict(list), random_for("sampling")

    def ours(step: int) -> float:
        with mixed_precision(load.device, load.precision):
            lengths["ours"] += generate(policy, prompts(step).context, SAMPLE, random).lengths.tolist()
        return rows

    def theirs(step: int) -> float:
        with torch.no_grad(), model.autocast():
            replies = model.write(model.encode(batch(step)), shape.max_tokens, Sampling())
        lengths["textbook"] += count_tokens(replies).tolist()
        return rows

    timings = load.clock.race({"ours": ours, "textbook": in_each_precision(load, model, theirs)}, batch)
    load.report.timings(f"Sampling a reply to each of {rows} contexts", "replies", timings)
    load.lengths(lengths)
    load.report.ratio(DEFAULTS, "Sampled replies, over the textbook", *timings.values(), 2)


def self_play(load: Workload) -> None:
    """Ours steps the real environment; the textbook only appends to lists."""
    shape, rows, train = load.recipe("self-play")[0], load.scaled(DIALOGUES), load.train
    policy, model = load.policy(shape, load.prior()), textbook(load, shape, load.prior())
    mixture = Mixture([Term("tokens", 1, Tokens())], untrained_resources(load, policy))
    env = DialogueEnv(mixture, None, rows, shape.max_tokens, turns=TURNS, rule="none")
    openers = cache(lambda step: train.utterances(train.draw(train.openers, rows, random_for(step), run=1)))
    lengths, random = defaultdict(list), random_for("self-play")

    def ours(step: int) -> float:
        with mixed_precision(load.device, load.precision):
            env.reset(options={"context": Context.after(openers(step))})
            while len(env.rows):
                replies = generate(policy, env.context, SAMPLE, random)
                env.step(replies)
                lengths["ours"] += replies.lengths.tolist()
        return rows * TURNS

    def theirs(step: int) -> float:
        dialogues = [[opener] for opener in load.ids(openers(step))]
        with model.autocast():
            for _ in range(TURNS):
                replies = unpadded(model.reply(dialogues, shape.max_tokens, Sampling()))
                dialogues = [[*turns, reply] for turns, reply in zip(dialogues, replies, strict=True)]
                lengths["textbook"] += map(len, replies)
        return rows * TURNS

    timings = load.clock.race({"ours": ours, "textbook": in_each_precision(load, model, theirs)}, openers)
    load.report.timings(f"{rows} sampled dialogues of {TURNS} turns", "turns", timings)
    load.lengths(lengths)
    load.report.ratio(DEFAULTS, "Self-play turns, over the textbook", *timings.values(), 2)


def monte_carlo(load: Workload) -> None:
    """Both sides value the same real replies, cut off at the length cap."""
    shape, rows = load.plan()[0], load.scaled(VALUED)
    policy, model = load.policy(shape, load.prior()), textbook(load, shape, load.prior())
    mixture = Mixture([Term("tokens", 1, Tokens())], untrained_resources(load, policy))
    lengths, random = defaultdict(list), random_for("completions")
    # One batch throughout, because the textbook's cost a token depends on the longest reply.
    context, replies = load.prompts(rows, 0)
    replies, histories = replies.fit(shape.max_tokens), model.collate(load.histories(context))
    ids = replies.tokens.clamp(max=len(load.data.vocabulary) - 1)

    def ours(step: int) -> float:
        with mixed_precision(load.device, load.precision):
            totals = mixture(context, replies).total
            values = action_values(policy, mixture, context, replies, totals, ROLLOUTS, SAMPLE, random)
        lengths["ours"] += values[replies.mask].tolist()
        return rows

    def theirs(step: int) -> float:
        with model.autocast():
            values = model.action_values(histories, ids, count_tokens, ROLLOUTS)
        lengths["textbook"] += values[replies.mask].tolist()
        return rows

    timings = load.clock.race({"ours": ours, "textbook": in_each_precision(load, model, theirs)})
    case = f"{ROLLOUTS} completions from each of the {int(replies.lengths.sum())} tokens of {rows} replies"
    load.report.timings(case, "replies", timings)
    load.lengths(lengths)
    load.report.ratio(DEFAULTS, "Monte Carlo action values, over the textbook", *timings.values(), 2)
