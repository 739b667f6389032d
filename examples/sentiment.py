"""A Hugging Face classifier as a reward, called once for each batch. Needs the `transformers` extra.

rejoinder train MODEL --reward examples/sentiment.py:Sentiment=1 --reward coherence=0.3 --out runs/cheerful
"""

from dataclasses import dataclass

from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rejoinder import Context, Resources, Reward, Utterances


@dataclass
class Sentiment(Reward):
    """The probability of `label`. Fields are options: 'examples/sentiment.py:Sentiment(label=NEGATIVE)=1'."""

    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    label: str = "POSITIVE"

    bounds = (0.0, 1.0)

    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        self.tokeniser = AutoTokenizer.from_pretrained(self.model)
        self.network = AutoModelForSequenceClassification.from_pretrained(self.model).eval()

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        batch = self.tokeniser(
            self.vocabulary.texts(replies), padding=True, truncation=True, return_tensors="pt"
        )
        logits = self.network.to(context.device)(**batch.to(context.device)).logits
        return logits.softmax(1)[:, self.network.config.label2id[self.label]]
