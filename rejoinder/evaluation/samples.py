"""The same few contexts, answered at every review, so that one can watch the replies change."""

import numpy as np
import torch

from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Examples
from rejoinder.envs.base import transcript
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import GREEDY, SAMPLE

CONTEXTS, DIALOGUES, TURNS, LABELS = 6, 3, 6, 7


def shown_turns(examples: Examples, turns: np.ndarray, count: int) -> np.ndarray:
    """A fixed random few, short ones first, so that they fit on a line."""
    turns = random_for("showcase").permutation(turns)
    return turns[np.argsort(examples.sizes[np.maximum(turns - 1, 0)] > 16, kind="stable")[:count]]


def showcase(policy: Policy, examples: Examples, turns: np.ndarray) -> dict[str, str]:
    """Text for TensorBoard, by tag."""
    vocabulary = policy.vocabulary
    context = examples.context(shown_turns(examples, turns, CONTEXTS))
    ways = {
        "greedy": generate(policy, context, GREEDY),
        "sampled": generate(policy, context, SAMPLE, random_for("show")),
    }
    for index, label in enumerate(policy.labels[:LABELS]):
        ways[label] = generate(policy, context.asking(index), GREEDY)
    columns = {way: vocabulary.texts(replies) for way, replies in ways.items()}
    replies = [
        "\n".join([f"> {heard}", *(f"  {way:<12} {texts[row]}" for way, texts in columns.items())])
        for row, heard in enumerate(vocabulary.texts(context.last()))
    ]
    talk, random = Context.after(examples.utterances(examples.openers[:DIALOGUES])), random_for("show")
    for _ in range(TURNS):
        talk = choose_labels(policy, talk, torch.from_numpy(random.random(len(talk))).to(talk.device))
        talk = talk.then(generate(policy, talk, GREEDY))
    return {
        "samples/replies": "\n\n".join(replies),
        "samples/self_play": "\n\n".join(map(transcript, talk.texts(vocabulary))),
    }
