"""Environments assembled from a model, a mixture and prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rejoinder.agents.api import ChatServer
from rejoinder.agents.partners import FunctionPartner, Partner, PolicyPartner, ServerPartner, script_of
from rejoinder.agents.policy import Policy
from rejoinder.agents.pretrained.policy import PretrainedPolicy
from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.files import read_lines
from rejoinder.envs.base import BatchedEnv
from rejoinder.envs.dialogue import DialogueEnv
from rejoinder.envs.prompts import CorpusPrompts, Openers, OwnPrompts, Prompts
from rejoinder.envs.single import SingleEnv
from rejoinder.envs.tokens import TokenEnv
from rejoinder.errors import RejoinderError, unknown
from rejoinder.rewards.catalogue import Rewards, parse_terms
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime.arguments import checks_arguments
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.fingerprints import file_fingerprint, value_fingerprint
from rejoinder.runtime.plugins import load_object
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.helpers import backward_model
from rejoinder.storage.mixtures import build_mixture
from rejoinder.storage.model import Model, ModelSource, hf_name, load_model, open_model
from rejoinder.storage.provenance import CorpusSource, ModelCorpus

Speaker = Model | ChatServer | Callable[[list[str]], str]
PartnerSource = Speaker | str | Path

RANKED_OPENERS = 20_000
ENV_OPTIONS = (
    *("max_tokens", "turns", "stop", "acts", "standardise", "partner_prompt"),
    *("random_labels", "prompts_file", "openers_kept", "own_prompts"),
)
"""The settings of `train` that shape the environment, and not the trainer."""


def open_partner(partner: PartnerSource, device: torch.device) -> Speaker:
    """A model from its directory, a server's as api:NAME, or a function of text from file.py:function or
    module:function."""
    if not isinstance(partner, str | Path):
        return partner
    if isinstance(partner, str) and partner.startswith("api:"):
        return ChatServer(partner.removeprefix("api:"))
    if hf_name(partner) or ":" not in Path(partner).name or Path(partner).expanduser().exists():
        return load_model(partner, device)
    if not callable(function := load_object(str(partner))):
        raise RejoinderError(
            f"The partner {partner} must be a function from the turns so far to the next one."
        )
    return function


def partner_fingerprint(partner: Speaker | None, named: bool) -> str | None:
    """A function that was `named`, and not passed from Python, is known by its file."""
    if isinstance(partner, Model):
        return partner.fingerprint()
    if isinstance(partner, ChatServer):
        return f"api:{partner.model}"
    return partner and (file_fingerprint if named else value_fingerprint)(partner)


def speaker_for(
    who: Speaker,
    decoding: Decoding = SAMPLE,
    acts: Sequence[str] = (),
    source: ModelCorpus | None = None,
    prompt: str | None = None,
) -> Partner:
    """`source` is where the backward model for reranking comes from, if not the model's own corpus.
    `prompt` is a system prompt."""
    if isinstance(who, ChatServer):
        return ServerPartner(who, prompt, decoding)
    if not isinstance(who, Model):
        return FunctionPartner(who)
    backward = backward_model(source or ModelCorpus(who)) if decoding.rerank else None
    if prompt and isinstance(policy := who.policy, PretrainedPolicy):
        who = replace(who, policy=policy.prompted(prompt))
    return PolicyPartner(who.policy, decoding, acts, backward)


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


def build_env(
    policy: Policy,
    supervised: Policy,
    mixture: Mixture,
    given: CorpusPrompts | Openers,
    settings: TrainSettings,
    partner: Speaker | None = None,
) -> BatchedEnv:
    """The `supervised` policy chooses the labels, or `policy` could learn to ask itself for easy ones."""
    prompts: Prompts = OwnPrompts(policy, given, settings.own_prompts) if settings.own_prompts else given
    max_tokens = settings.max_tokens or policy.max_tokens
    common = (mixture, prompts, settings.prompts, max_tokens, settings.samples, policy.labels)
    if settings.env == "token":
        return TokenEnv(*common)
    script = script_of(settings.acts, policy.labels)
    label_chooser = PolicyPartner(supervised, script=script) if policy.labels else None
    other = None if partner is None else speaker_for(partner, prompt=settings.partner_prompt)
    return DialogueEnv(*common, settings.turns, settings.stop, other, label_chooser, scripted=bool(script))


@checks_arguments
def make(
    env: str,
    model: ModelSource,
    reward: Rewards = "length",
    partner: PartnerSource | None = None,
    corpus: CorpusSource | None = None,
    device: str | torch.device = "cpu",
    render_mode: str | None = None,
    **options: Any,
) -> SingleEnv:
    """What `gymnasium.make` calls."""
    if partner is not None and env != "dialogue":
        raise RejoinderError("Only the dialogue environment takes a partner.")
    for name in options.keys() - set(ENV_OPTIONS):
        raise unknown("option of the environment", name, ENV_OPTIONS)
    named = {"env": env, "partner": partner if isinstance(partner, str) else None}
    model, settings = open_model(model, device), TrainSettings.of(options | named)
    settings.refuse_idle(options, labelled=bool(model.labels))
    settings = replace(settings, prompts=1, samples=1, random_labels=options.get("random_labels", 0.0))
    source, other = ModelCorpus(model, corpus), partner and open_partner(partner, model.policy.device)
    prompts = (
        read_openers(settings.prompts_file, model)
        if settings.prompts_file
        else corpus_prompts(source, settings)
    )
    terms, openers = parse_terms(reward, settings.standardise), prompts if settings.prompts_file else None
    mixture = build_mixture(terms, source, floor=env == "dialogue", prompts=openers)
    return SingleEnv(
        build_env(model.policy, model.supervised(), mixture, prompts, settings, other or None), render_mode
    )


# Gymnasium reads the render modes off the entry point.
vars(make)["metadata"] = SingleEnv.metadata
