"""Any reward as a figure: its mean over each model's sampled replies to the same contexts."""

import numpy as np

from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.corpora.context import ABSENT
from rejoinder.corpora.examples import Examples
from rejoinder.evaluation.glossary import REWARD
from rejoinder.evaluation.reply_figures import Figures, TestSet
from rejoinder.metrics.measure import ratio_of
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import Decoding
from rejoinder.storage.model import Model


def reward_figures(
    model: Model, examples: Examples, test_set: TestSet, mixture: Mixture, labels: tuple[str, ...]
) -> Figures:
    """One `mixture` scores all the models. It knows `labels`, which need not be this model's."""
    settings, figures, runs = test_set.settings, Figures(), []
    mixture.vocabulary, decoding = model.vocabulary, Decoding(max_tokens=settings.max_tokens)
    with mixed_precision(examples.device):
        context = choose_labels(model.policy, examples.context(test_set.turns))
        theirs = context.label.new_tensor(
            [*(labels.index(n) if n in labels else ABSENT for n in model.labels), ABSENT]
        )
        for run in range(settings.runs):
            replies = generate(model.policy, context, decoding, random_for(settings.seed, run))
            runs.append(mixture(context.asking(theirs[context.label]), replies).terms)
    for name in runs[0]:
        scores = np.stack([terms[name].cpu().numpy() for terms in runs])
        if not np.isnan(scores).all():
            measure = ratio_of(np.nansum(scores, 0), (~np.isnan(scores)).sum(0))
            figures.unseen[REWARD + name] = measure.subset(test_set.unseen).value
            figures.measures[REWARD + name] = measure.grouped(test_set.dialogues)
    return figures
