"""Environments assembled from a model directory, a reward specification and the model's corpus."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rejoinder.agents.partners import FunctionPartner, Partner, PolicyPartner, label_index
from rejoinder.corpora.context import Context
from rejoinder.corpora.encoded import at_most
from rejoinder.envs.base import BatchedEnv
from rejoinder.envs.dialogue import DialogueEnv
from rejoinder.envs.prompts import CorpusPrompts, OwnPrompts, Prompts
from rejoinder.envs.single import SingleEnv
from rejoinder.envs.tokens import TokenEnv
from rejoinder.errors import RejoinderError
from rejoinder.rewards.catalogue import parse_term
from rejoinder.rewards.mixture import Mixture, Term
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.plugins import load_object
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.model import Model, load_model
from rejoinder.storage.workshop import Workshop

PartnerSource = Model | str | Path | Callable[[list[str]], str]

RANKED_OPENERS = 20_000


def open_partner(partner: PartnerSource, device: torch.device) -> Model | Callable[[list[str]], str]:
    """A model from its directory, or a function of text from file.py:function or module:function."""
    if not isinstance(partner, str | Path):
        return partner
    if ":" not in Path(partner).name or Path(partner).exists():
        return load_model(partner, device)
    function = load_object(str(partner))
    if not callable(function):
        raise RejoinderError(
            f"The partner {partner} must be a function from the turns so far to the next one."
        )
    return function


def speaker_for(
    who: Model | Callable[[list[str]], str], decoding: Decoding = SAMPLE, acts: Sequence[str] = ()
) -> Partner:
    if not isinstance(who, Model):
        return FunctionPartner(who)
    backward = Workshop(who).frozen("backward").policy if decoding.rerank else None
    return PolicyPartner(who.policy, decoding, acts, backward)


def script_of(acts: Iterable[str], labels: Sequence[str]) -> tuple[str, ...]:
    """Checked labels, from names that may also be joined by commas."""
    names = [name for act in acts for name in ([act] if act in labels else act.split(","))]
    return tuple(labels[label_index(name, labels)] for name in names)


def build_env(
    workshop: Workshop, mixture: Mixture, settings: TrainSettings, partner: PartnerSource | None = None
) -> BatchedEnv:
    model, train = workshop.model, workshop.train
    turns = train.replies if settings.openers_kept == 1 else _least_dull(workshop, settings.openers_kept)
    corpus = CorpusPrompts(train, turns, len(model.labels), settings.random_labels)
    prompts: Prompts = (
        OwnPrompts(model.policy, corpus, settings.own_prompts) if settings.own_prompts else corpus
    )
    common = (
        mixture,
        prompts,
        settings.prompts,
        settings.max_tokens or model.policy.max_tokens,
        settings.samples,
        model.labels,
    )
    if settings.env == "token":
        return TokenEnv(*common)
    script = script_of(settings.acts, model.labels)
    # The frozen model chooses the labels, so that the policy cannot learn to ask itself for easy ones.
    director = PolicyPartner(workshop.frozen("forward").policy, script=script) if model.labels else None
    other = None if partner is None else speaker_for(open_partner(partner, workshop.device))
    return DialogueEnv(*common, settings.turns, settings.stop, other, director, scripted=bool(script))


def _least_dull(workshop: Workshop, share: float) -> np.ndarray:
    """Opener filtering (Li et al. 2016): the prompts whose last turn is least likely to draw a dull reply."""
    train, ease = workshop.train, Mixture([parse_term("ease-of-answering")], workshop)
    turns, scores = at_most(train, train.replies, RANKED_OPENERS), []
    with mixed_precision(workshop.device):
        for part in train.in_batches(turns - 1, 8192):
            said = train.utterances(part)
            scores += ease(Context.after(said), said).total.tolist()
    return np.sort(turns[np.argsort(scores)[-max(1, round(share * len(turns))) :]])


def make(
    env: str,
    model: Model | str | Path,
    reward: str | Term | Sequence[str | Term] = "length",
    partner: PartnerSource | None = None,
    corpus: str | Path | None = None,
    device: str = "cpu",
    render_mode: str | None = None,
    **settings: Any,
) -> SingleEnv:
    """What `gymnasium.make` calls. `settings` are those of `rejoinder train`, such as turns or max_tokens."""
    if partner is not None and env != "dialogue":
        raise RejoinderError("Only the dialogue environment takes a partner.")
    chosen = TrainSettings.of({"random_labels": 0.0, **settings, "env": env})
    workshop = Workshop(model if isinstance(model, Model) else load_model(model, device), corpus)
    rewards = [reward] if isinstance(reward, str | Term) else reward
    mixture = workshop.mixture(rewards, chosen.standardise, floor=env == "dialogue")
    one = replace(chosen, prompts=1, samples=1)
    return SingleEnv(build_env(workshop, mixture, one, partner), render_mode)


# Gymnasium reads the render modes off the entry point.
vars(make)["metadata"] = SingleEnv.metadata
