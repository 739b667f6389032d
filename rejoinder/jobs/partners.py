"""Partners, from the names that users give them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from rejoinder.agents.api import ChatServer
from rejoinder.agents.partners import FunctionPartner, Partner, PolicyPartner, ServerPartner
from rejoinder.agents.pretrained.policy import PretrainedPolicy
from rejoinder.errors import RejoinderError
from rejoinder.runtime.fingerprints import file_fingerprint, value_fingerprint
from rejoinder.runtime.plugins import load_object
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.storage.helpers import backward_model
from rejoinder.storage.model import Model, hf_name, load_model
from rejoinder.storage.provenance import ModelCorpus

Speaker = Model | ChatServer | Callable[..., str]
PartnerSource = Speaker | str | Path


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


def _fingerprint(partner: Speaker, named: bool) -> str | None:
    """A function that was `named`, and not passed from Python, is known by its file."""
    if isinstance(partner, Model):
        return partner.fingerprint()
    if isinstance(partner, ChatServer):
        return f"api:{partner.model}"
    return (file_fingerprint if named else value_fingerprint)(partner)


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


def pool_fingerprint(
    pool: Sequence[Speaker], given: Sequence[PartnerSource]
) -> str | list[str | None] | None:
    found = [_fingerprint(who, isinstance(name, str)) for who, name in zip(pool, given, strict=True)]
    return found if found[1:] else next(iter(found), None)
