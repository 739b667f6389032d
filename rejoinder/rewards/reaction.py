"""A reward for what a reply draws out of the other speaker."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents.api import ChatServer
from rejoinder.agents.decoding import choose_labels
from rejoinder.agents.partners import FunctionPartner, Partner, PolicyPartner, ServerPartner
from rejoinder.agents.pretrained.hub import current_revision
from rejoinder.agents.pretrained.partner import open_hf_partner
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Partial, Resources
from rejoinder.rewards.mixture import Mixture
from rejoinder.rewards.reading import ModelReward
from rejoinder.runtime.files import digest
from rejoinder.runtime.fingerprints import file_fingerprint
from rejoinder.runtime.plugins import load_object
from rejoinder.settings.base import Count
from rejoinder.settings.decoding import Decoding
from rejoinder.settings.model import MaxTokens
from rejoinder.settings.train import takes_prompt


@dataclass
class Reaction(ModelReward):
    """The `partner` answers the reply, and another `reward` scores that answer. The partner is hf:NAME or
    api:NAME, with a system `prompt`, or file.py:function; by default, the supervised model. It answers
    greedily, in up to `max_tokens`, at most `batch` replies at once."""

    reward: str
    partner: str | None = None
    prompt: str | None = None
    max_tokens: MaxTokens = 32
    batch: Count = 32

    range = "that of its reward"

    def __post_init__(self) -> None:
        from rejoinder.rewards.catalogue import parse_term  # which imports this module

        self.term = parse_term(self.reward)
        if self.term.weight != 1 or self.term.standardise:
            raise RejoinderError(f"Give the weight, or standardise, to reaction and not to {self.reward!r}.")
        if "labels" in self.term.reward.needs:
            raise RejoinderError(f"{self.term.name} cannot score a reaction, of which no label is asked.")
        if self.prompt and not takes_prompt(self.partner):
            raise RejoinderError(
                "reaction's prompt would do nothing: it needs a partner api:NAME or hf:NAME."
            )
        self.decoding = Decoding("greedy", max_tokens=self.max_tokens)
        self.speaker: Partner | None = None
        self.source = digest([self.term.source, self.partner and self._open(self.partner)])

    def _open(self, partner: str) -> str | None:
        """Opens a partner that costs nothing to open. Returns a digest of what it is."""
        kind, _, name = partner.partition(":")
        if kind == "hf":
            return current_revision(name)
        if kind == "api":
            self.speaker = ServerPartner(ChatServer(name), self.prompt, self.decoding)
            return None
        if not name or not callable(function := load_object(partner)):
            raise RejoinderError(
                f"reaction's partner must be hf:NAME, api:NAME or file.py:function, not {partner!r}."
            )
        self.speaker = FunctionPartner(function)
        return file_fingerprint(function)

    @property
    def needs(self) -> tuple[str, ...]:
        return self.term.reward.needs + ("forward",) * (self.partner is None)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.term.reward.bounds

    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        self.scorer = Mixture([self.term], resources)
        if self.term.reward.learned is not None:
            raise RejoinderError(
                f"{self.term.name} cannot score a reaction: it learns from the policy's replies."
            )
        if self.partner is None:
            self.speaker = PolicyPartner(resources.frozen["forward"].policy, self.decoding)
        elif self.partner.startswith("hf:"):
            self.speaker = open_hf_partner(
                self.partner.removeprefix("hf:"), self.prompt, "cpu", self.decoding
            )

    def __call__(self, context: Context, replies: Utterances) -> Partial:
        heard = context.then(replies)
        # In bfloat16, a row's greedy answer could depend on the rows beside it.
        with torch.autocast(context.device.type, enabled=False):
            values = torch.cat([self._score(heard[rows]) for rows in heard.parts(self.batch)])
        return Partial(values, ~values.isnan())

    def _score(self, heard: Context) -> Tensor:
        assert self.speaker is not None
        asked = heard
        if isinstance(self.speaker, PolicyPartner):
            policy = self.speaker.policy.to(heard.device)
            asked = heard.asking(
                choose_labels(policy, heard.converted(self.vocabulary, policy.vocabulary)).label
            )
        answers = self.speaker.reply(asked, self.vocabulary, np.random.default_rng(0))
        return self.scorer(heard, answers).terms[self.term.name]
