"""The rewards of Kawano et al. 2019, which are trained in turn with the policy."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Adversary, Partial, Resources
from rejoinder.settings.base import Positive, Weight


class _Discriminator(Adversary):
    """Its network's last class is "fake"."""

    bounds = (0.0, 1.0)

    def prepare(self, resources: Resources) -> None:
        self.learned = copy.deepcopy(resources.classifiers[self.needs[0]])

    def real_class(self, context: Context) -> Tensor:
        return context.label

    def discriminator_loss(
        self, context: Context, real: Utterances, fake: Utterances
    ) -> tuple[Tensor, Tensor]:
        rows = torch.arange(len(context), device=context.device)
        scores = self.learned(context[rows.repeat(2)], Utterances.cat([real, fake]))
        classes = torch.cat([self.real_class(context), torch.full_like(rows, scores.shape[1] - 1)])
        taken_for_fake = scores[:, -1].exp() > 0.5
        loss = F.nll_loss(scores, classes, ignore_index=ABSENT, reduction="none")
        return loss, taken_for_fake == (classes == scores.shape[1] - 1)


@dataclass
class ExplicitDiscriminator(_Discriminator):
    """D(label | reply, context), from a classifier over the labels and "fake" (Kawano et al. 2019, eq. 10).
    That is P(label | real) * P(real); `realism` is an exponent on P(real), and `power` one on the whole.
    A power below 1 still tells replies apart where all are far from the label."""

    realism: Weight = 1.0
    power: Positive = 1.0

    needs = ("discriminator", "labels")

    def __call__(self, context: Context, replies: Utterances) -> Partial:
        scores = self.learned(context, replies)
        asked, real = scores.gather(1, context.label.clamp(min=0)[:, None])[:, 0], scores[:, :-1].logsumexp(1)
        return Partial(
            (asked + (self.realism - 1) * real).mul(self.power).exp().clamp(max=1), context.label != ABSENT
        )


@dataclass
class ImplicitDiscriminator(_Discriminator):
    """D(real | reply, context, label), from a real-or-fake classifier that reads the label
    (Kawano et al. 2019, eq. 9). Without labels it is plain SeqGAN."""

    needs = ("implicit-discriminator",)

    def real_class(self, context: Context) -> Tensor:
        return torch.zeros_like(context.label)

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        return self.learned(context, replies)[:, 0].exp()
