"""A pretrained model, as it was published, on the other side of a dialogue."""

import torch

from rejoinder.agents.partners import Partner, PolicyPartner
from rejoinder.agents.pretrained.hub import current_revision, locate
from rejoinder.agents.pretrained.policy import PretrainedPolicy
from rejoinder.settings.decoding import GREEDY, Decoding
from rejoinder.settings.model import Adaptation


def open_hf_partner(
    name: str, prompt: str | None, device: torch.device | str, decoding: Decoding = GREEDY
) -> Partner:
    with torch.random.fork_rng([]):
        policy = PretrainedPolicy(
            Adaptation(locate(name), current_revision(name), lora_rank=1, lora_layers=1)
        )
    policy.system = prompt
    return PolicyPartner(policy.to(device).eval(), decoding)
