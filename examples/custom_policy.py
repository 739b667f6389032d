"""A policy of your own, pretrained, tuned and evaluated like a built-in one.

    python examples/custom_policy.py runs/custom

A model's folder never holds code, so open it again with `load_model(folder, policy=BagOfWords)`.
"""

import sys
from pathlib import Path

from torch import Tensor, nn

import rejoinder
from rejoinder import Context, Policy, State, Vocabulary


class BagOfWords(Policy):
    """A GRU that starts from the mean word vector of the last turn. `start` and `step` are all it needs."""

    def __init__(self, vocabulary: Vocabulary, labels: tuple[str, ...], width: int = 64) -> None:
        super().__init__(vocabulary, max_tokens=20)  # pass `labels` on too, if it reads `context.label`
        self.words, self.cell = nn.Embedding(len(vocabulary), width), nn.GRUCell(width, width)
        self.logits = nn.Linear(width, len(vocabulary))

    def start(self, context: Context) -> State:
        heard = context.last()
        vectors = self.words(self.known(heard.tokens)) * heard.mask[..., None]
        return State(hidden=vectors.sum(1) / heard.lengths[:, None])

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        hidden = self.cell(self.words(token), state["hidden"])
        return self.logits(hidden), State(hidden=hidden)


def main(out: Path, pretraining: int = 300, tuning: int = 50) -> list[dict]:
    """Its figures on the starter corpus, before and after tuning."""
    settings = rejoinder.PretrainSettings(steps=pretraining, batch_tokens=600, learning_rate=2e-2)
    pretrained = rejoinder.pretrain("starter", out / "pretrained", settings, policy=BagOfWords, reuse=True)
    mixture = rejoinder.TrainSettings(
        ("length(target=12)=1", "repetition=1"), steps=tuning, prompts=16, learning_rate=5e-3, supervised=0.5
    )
    tuned = rejoinder.train(pretrained, out / "tuned", mixture, reuse=True)
    measures = rejoinder.EvaluateSettings(measure="replies", runs=1, pairs=300)
    return rejoinder.evaluate([pretrained, tuned], measures)["models"]


if __name__ == "__main__":
    for figures in main(Path(sys.argv[1])):
        print("{model}: {tokens_sampled:.1f} tokens a reply, perplexity {perplexity:.1f}".format(**figures))
