"""A policy of your own, pretrained and then tuned by rejoinder's trainers.

    python examples/custom_policy.py MODEL

MODEL supplies the vocabulary, the corpus and the rewards. A model directory never holds code, so saving
this policy is up to you: it is an ordinary torch module.
"""

import sys

import torch
from torch import Tensor, nn

from rejoinder import Policy, State, TrainSettings, load_model
from rejoinder.agents.recurrent.embedding import Embedding
from rejoinder.agents.recurrent.softmax import AdaptiveSoftmax
from rejoinder.corpora.context import Context
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.jobs.environments import build_env
from rejoinder.settings.pretrain import Schedule
from rejoinder.storage.workshop import Workshop
from rejoinder.trainers.batches import BatchSampler
from rejoinder.trainers.health import Health
from rejoinder.trainers.objectives import likelihood
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer
from rejoinder.trainers.supervised import SupervisedTrainer


class BagOfWords(Policy):
    """A GRU that starts from the mean word vector of the last turn. `start` and `step` are all it needs."""

    def __init__(self, vocabulary: Vocabulary, width: int = 64) -> None:
        super().__init__(vocabulary, max_tokens=20)
        self.words, self.cell = Embedding(len(vocabulary), width), nn.GRUCell(width, width)
        self.output = AdaptiveSoftmax(self.words)

    def start(self, context: Context) -> State:
        heard = context.last()
        vectors = self.words(heard.tokens.flatten()).unflatten(0, heard.tokens.shape)
        return State(hidden=(vectors * heard.mask[..., None]).sum(1) / heard.lengths[:, None])

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        hidden = self.cell(self.words(token), state["hidden"])
        return hidden, State(hidden=hidden)


def main(model: str, pretraining: int = 300, tuning: int = 50) -> tuple[Health, Health]:
    """Its validation figures before and after tuning."""
    torch.manual_seed(0)
    workshop = Workshop(load_model(model))
    policy = BagOfWords(workshop.vocabulary).to(workshop.device)
    train, held_out = workshop.train, workshop.data.held_out
    schedule = Schedule(steps=pretraining, learning_rate=2e-2, optimiser="adam")
    SupervisedTrainer(
        policy, likelihood, BatchSampler(train, train.turns, 600, 1, 0), held_out, schedule
    ).train()

    settings = TrainSettings(steps=tuning, prompts=16, supervised_tokens=300, learning_rate=5e-3)
    env = build_env(workshop, workshop.mixture(["length(target=12)=1", "repetition=1"]), settings)
    trainer = PolicyGradientTrainer(policy, env, train, held_out, settings)
    before = trainer.watch.measure()
    trainer.train()  # Given a folder, it also writes TensorBoard events and checkpoints.
    return before, trainer.watch.measure()


if __name__ == "__main__":
    for moment, health in zip(("Before", "After"), main(sys.argv[1]), strict=True):
        print(f"{moment} tuning: reward {health.reward:.2f}, perplexity {health.perplexity:.1f}")
