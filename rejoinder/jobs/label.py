"""The `corpus label` job: a model's classifier labels another corpus."""

from typing import TextIO

import numpy as np

from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.encoded import no_labels
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.writing import ModelLabels, write_corpus
from rejoinder.evaluation.judges import Judges
from rejoinder.runtime.terminal import progress
from rejoinder.storage.provenance import ModelCorpus


def label_corpus(corpus: Corpus, source: ModelCorpus, handle: TextIO) -> int:
    """Writes `corpus` as a dialogue file, marked as model-labelled, and returns its number of dialogues.

    The classifier is the judge of the model's corpus, `source`.
    """
    data, model = source.data, source.model
    judges = Judges(data.corpus, model.card.label_set, [model.directory], data.device)
    if judges.data.label_set is None:
        raise no_labels(data.corpus, f"Labelling with {model.directory}")
    judges.judge  # noqa: B018 (trained now, so that its progress bar does not cut into this one)
    indices = {}
    with progress(
        "labelling", sum(len(split.speakers) for split in corpus.splits.values()), unit="turn"
    ) as bar:
        for name in corpus.splits:
            examples, found = (
                Examples(corpus, name, judges.vocabulary, device=data.device),
                [np.zeros(0, int)],
            )
            for turns in examples.in_batches(np.arange(len(examples.sizes)), 16_384):
                found.append(judges.label(*examples.batch(turns), judges.vocabulary))
                bar.update(len(turns))
            indices[name] = np.concatenate(found)
    return write_corpus(corpus, handle, ModelLabels(judges.data.label_set, judges.labels, indices))
