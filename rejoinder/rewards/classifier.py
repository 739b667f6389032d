from dataclasses import dataclass

from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Partial, Resources, Reward


@dataclass
class LabelClassifier(Reward):
    """P(label | reply), from a frozen classifier that sees no context and takes all labels to be equally
    common. It pays for replies whose words alone show the label."""

    needs = ("classifier", "labels")
    bounds = (0.0, 1.0)

    def prepare(self, resources: Resources) -> None:
        self.network = resources.classifiers["classifier"]

    def __call__(self, context: Context, replies: Utterances) -> Partial:
        asked = self.network(context, replies).gather(1, context.label.clamp(min=0)[:, None])[:, 0]
        return Partial(asked.exp(), context.label != ABSENT)
