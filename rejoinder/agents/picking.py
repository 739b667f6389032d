"""A policy's private pick among some texts: the one that it finds likeliest as its reply."""

from collections.abc import Sequence
from math import log

import torch

from rejoinder.agents.decoding import generate
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.settings.decoding import Decoding

WORTH_GUESSING = 6
"""With more choices than this, decoding one costs less than scoring all."""


@torch.no_grad()
def likeliest_choices(policy: Policy, context: Context, choices: Sequence[Sequence[str]]) -> list[str]:
    """`context` asks for the choice, in the policy's ids. Of equally likely choices, the first is taken."""
    texts = list(dict.fromkeys(text for offered in choices for text in offered))
    table, places = (
        policy.vocabulary.encode(texts, context.device),
        {text: at for at, text in enumerate(texts)},
    )
    picks: dict[int, str] = {}
    if sum(map(len, choices)) > WORTH_GUESSING * len(choices):
        # A reply that has over half of the probability is the likeliest, whatever the others have.
        said = generate(policy, context, Decoding("greedy", max_tokens=table.width))
        keys, sure = table.keys(), (_log_probs(policy, context, said) > log(0.5)).tolist()
        for row, key in enumerate(said.keys()):
            if sure[row] and (found := [text for text in choices[row] if keys[places[text]] == key]):
                picks[row] = found[0]
    if unsure := [row for row in range(len(choices)) if row not in picks]:
        pairs = context.turn.new_tensor([(row, places[text]) for row in unsure for text in choices[row]])
        scores = _log_probs(policy, context[pairs[:, 0]], table[pairs[:, 1]]).split(
            [len(choices[row]) for row in unsure]
        )
        picks |= {row: choices[row][int(own.argmax())] for row, own in zip(unsure, scores, strict=True)}
    return [picks[row] for row in range(len(choices))]


def _log_probs(policy: Policy, context: Context, replies: Utterances) -> torch.Tensor:
    return torch.cat(
        [
            policy.log_probs(context[rows], replies[rows]).sum(1)
            for rows in context.parts(policy.batch_rows, replies)
        ]
    )
