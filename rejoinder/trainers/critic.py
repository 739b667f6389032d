"""The learned baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.envs.rollout import Rollout

HIDDEN = 64


class Critic(nn.Module):
    """Predicts how far a step's return lies from the batch's, from the policy's features and the steps left.

    Starting at zero, on top of the batch's mean, it needs no time to learn the scale of the rewards.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(width + 1, HIDDEN), nn.Linear(HIDDEN, 1)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, rollout: Rollout, features: Tensor) -> Tensor:
        """[episodes, steps], from the `Scores.features` that chose each step's first token."""
        steps = rollout.rewards.shape[1]
        begins = (rollout.step != F.pad(rollout.step, (1, 0), value=-1)[:, :-1])[rollout.replies.mask]
        step = rollout.step[rollout.replies.mask][begins]
        inputs = [
            F.layer_norm(features[begins].to(self.out.weight.dtype), features.shape[1:]),
            1 - step[:, None] % steps / steps,
        ]
        with torch.autocast(features.device.type, enabled=False):
            values = self.out(self.hidden(torch.cat(inputs, 1)).relu())[:, 0]
        return values.new_zeros(rollout.rewards.numel()).index_copy(0, step, values).view(-1, steps)
