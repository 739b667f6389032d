from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from rejoinder.corpora.utterances import START
from rejoinder.rewards.base import Reward

B = 2_097_143


@dataclass
class Overuse(Reward):
    n: int = 2
    memory: int = 3000
    slack: float = 1.0
    free: float = 0.0
    mode: str = "mean"
    needs = ("corpus",)
    bounds = (-1.0, 0.0)

    def prepare(self, resources):
        super().prepare(resources)
        self.learned = nn.Module()
        self.counts = torch.zeros(B)
        self.seen = torch.zeros(1001)
        self.learned.register_buffer("counts", self.counts)
        self.learned.register_buffer("seen", self.seen)
        t = resources.train
        self.real, self.real_seen = torch.zeros(B), torch.zeros(1001)
        for part in t.in_batches(t.replies, 50000):
            self.add(self.real, self.real_seen, t.utterances(part), torch.from_numpy(t.labels[part]))

    def b(self, replies, labels):
        tokens = F.pad(replies.tokens, (self.n - 1, 0), value=START)
        b = (labels[:, None] + 1).expand(-1, replies.width)
        for s in range(self.n):
            b = (b * 65_599 + tokens[:, s : s + replies.width]) % B
        return b

    def add(self, counts, seen, replies, labels):
        x = self.b(replies, labels)[replies.mask]
        counts.index_add_(0, x, torch.ones(len(x)))
        seen.index_add_(0, labels + 1, torch.ones(len(labels)))

    def observe(self, replies, labels):
        d = max(0, 1 - len(replies) / self.memory)
        self.counts.mul_(d)
        self.seen.mul_(d)
        F.threshold(self.counts, 1e-6, 0.0, inplace=True)
        self.add(self.counts, self.seen, replies, labels)

    def __call__(self, context, replies):
        b = self.b(replies, context.label)
        seen = self.seen[context.label + 1, None].clamp(min=1)
        real = self.real[b] / self.real_seen[context.label + 1, None].clamp(min=1)
        m = replies.mask
        if self.mode == "share":
            return -((self.counts[b] / seen - self.slack * real - self.free).clamp(0, 1) * m).amax(1)
        e = (
            ((self.counts[b] + 1) / (self.slack * real * seen + 1 + self.free * seen)).log().clamp(min=0)
            * m
            / seen.log1p()
        )
        return -(e.sum(1) / replies.lengths if self.mode == "mean" else e.amax(1)).clamp(max=1)
