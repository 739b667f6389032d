"""The same few contexts, answered at every review, so that one can watch the replies change."""

import torch

from rejoinder.agents.decoding import generate
from rejoinder.agents.partners import PolicyPartner
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import Context
from rejoinder.envs.conversation import Conversation, transcript
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import GREEDY, SAMPLE

CONTEXTS, DIALOGUES, TURNS, LABELS = 6, 3, 6, 7


def shown_contexts(context: Context, count: int) -> Context:
    """A fixed random few, those whose last turn is short coming first, so that it fits on a line."""
    rows = torch.from_numpy(random_for("showcase").permutation(len(context))).to(context.device)
    long = context.pool.lengths[context.history[rows, -1]] > 17
    return context[rows[long.argsort(stable=True)[:count]]].recent(context.slots)


def showcase(policy: Policy, held_out: Context) -> dict[str, str]:
    """Text for TensorBoard, by tag."""
    vocabulary, context = policy.vocabulary, shown_contexts(held_out, CONTEXTS)
    labels = policy.labels[:LABELS]
    asked = Context.cat([context, *(context.asking(index) for index in range(len(labels)))])
    greedy, rows = vocabulary.texts(generate(policy, asked, GREEDY)), len(context)
    columns = {
        "greedy": greedy,
        "sampled": vocabulary.texts(generate(policy, context, SAMPLE, random_for("show"))),
    }
    columns |= {label: greedy[place * rows :] for place, label in enumerate(labels, 1)}
    replies = [
        "\n".join([f"> {heard}", *(f"  {way:<12} {texts[row]}" for way, texts in columns.items())])
        for row, heard in enumerate(vocabulary.texts(context.last()))
    ]
    talk = Conversation(Context.after(context[:DIALOGUES].last()), vocabulary)
    list(talk.play([PolicyPartner(policy, GREEDY)], TURNS, random_for("show")))
    return {
        "samples/replies": "\n\n".join(replies),
        "samples/self_play": "\n\n".join(map(transcript, talk.texts())),
    }
