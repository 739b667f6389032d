"""Control according to a judge of another kind: logistic regression on n-grams. Needs scikit-learn.

python benchmarks/second_judge.py MODEL [MODEL ...]

The reward and the usual judge are both recurrent networks, so a policy could be exploiting what they share.
"""

import sys

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import make_pipeline

import rejoinder
from rejoinder.agents.decoding import generate
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.runtime.devices import mixed_precision
from rejoinder.storage.provenance import ModelCorpus


def features(vocabulary: Vocabulary, context: Context, replies: Utterances) -> list[list[str]]:
    """Unigrams and bigrams of the reply and, apart, of the turn before it."""

    def grams(side: str, words: list[str]) -> list[str]:
        padded = ["<s>", *words, "</s>"]
        return [f"{side} {' '.join(padded[i : i + n])}" for n in (1, 2) for i in range(len(padded) - n + 1)]

    pairs = zip(vocabulary.spell(context.last()), vocabulary.spell(replies), strict=True)
    return [grams("before", before) + grams("reply", reply) for before, reply in pairs]


def main(paths: list[str]) -> None:
    models = [rejoinder.load_model(path, "cpu") for path in paths]
    data = ModelCorpus(models[0]).data
    train, test = data.split("train"), data.split("test")
    rows = [
        row
        for part in train.in_batches(train.replies, 50_000)
        for row in features(data.vocabulary, *train.batch(part, 1))
    ]
    judge = make_pipeline(
        CountVectorizer(analyzer=list, binary=True, min_df=2),
        SGDClassifier("log_loss", alpha=1e-4, average=True, max_iter=15, tol=None, random_state=0),
    ).fit(rows, train.labels[train.replies])

    def accuracy(vocabulary: Vocabulary, context: Context, replies: Utterances) -> float:
        return float((judge.predict(features(vocabulary, context, replies)) == context.label.numpy()).mean())

    print(f"real replies: {accuracy(data.vocabulary, *test.batch(test.replies)):.3f}")
    for path, model in zip(paths, models, strict=True):
        own = ModelCorpus(model).data.split("test")
        context = own.context(own.replies)
        anything = context.asking(context.label.new_tensor(np.arange(len(context)) % len(model.labels)))
        figures = []
        for name, asked, way in (
            ("sampled", context, "sample"),
            ("beam", context, "beam"),
            ("any act", anything, "sample"),
        ):
            with mixed_precision(context.device):
                replies = generate(model.policy, asked, rejoinder.Decoding(way), np.random.default_rng(0))
            figures.append(f"{name} {accuracy(model.vocabulary, asked, replies):.3f}")
        print(f"{path}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
