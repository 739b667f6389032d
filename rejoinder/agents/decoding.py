"""A policy's replies to any number of contexts, in bounded memory."""

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents.policy import Policy
from rejoinder.agents.stepping import beam_search
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.settings.decoding import Decoding

RERANKED_ROWS = 128
"""Each beam has its context's last turn scored, and that may be long."""

MANY_ROWS = 128


def precision_for(policy: Policy, decoding: Decoding, rows: int, precision: str = "auto") -> str:
    """With few rows, rounding the weights can cost more than bfloat16 saves. A small search is always in
    float32, so that other programs find the same reply."""
    cheap = rows >= MANY_ROWS or (policy.stored_in_bfloat16 and decoding.decode == "sample")
    return "float32" if precision == "auto" and not cheap else precision


def uniform(random: np.random.Generator, rows: int, tokens: int, device: torch.device) -> Tensor:
    """[rows, tokens, 2]: the randomness for sampling `rows` replies."""
    return torch.from_numpy(random.random((rows, tokens, 2), dtype=np.float32)).to(device)


def backward_log_probs(backward: Policy, context: Context, replies: Utterances) -> tuple[Tensor, Tensor]:
    """log p(last turn | reply) under a backward model, and the last turn's length; each [rows]."""
    last = context.last()
    return backward.log_probs(Context.after(replies), last).sum(1), last.lengths


@torch.no_grad()
def choose_labels(policy: Policy, context: Context, noise: Tensor | None = None) -> Context:
    """Fills in missing labels from the policy's next-label model: the likeliest, or by `noise` [rows]."""
    if not policy.labels or (context.label != ABSENT).all():
        return context
    states = (policy.start(context[rows]) for rows in context.parts(policy.batch_rows))
    shares = torch.cat([policy.label_log_probs(state) for state in states]).exp()
    drawn = shares.argmax(1) if noise is None else (shares.cumsum(1)[:, :-1] <= noise[:, None]).sum(1)
    return context.asking(torch.where(context.label == ABSENT, drawn, context.label))


@torch.no_grad()
def generate(
    policy: Policy,
    context: Context,
    decoding: Decoding,
    random: np.random.Generator | None = None,
    backward: Policy | None = None,
) -> Utterances:
    """One reply a row. Sampling needs `random`, and reranking the `backward` model."""
    width = decoding.max_tokens or policy.max_tokens
    # Reshaped sampling holds a score for every word of every row.
    size = max(
        1,
        policy.batch_rows // (decoding.beam if decoding.decode == "beam" else 4 if decoding.reshapes else 1),
    )
    parts = [Utterances.blank(0, width, context.device)]
    for part in (context[rows] for rows in context.parts(size)):
        if decoding.decode == "beam":
            parts.append(_search(policy, part, decoding, width, backward))
            continue
        noise = None
        if decoding.decode == "sample":
            noise = uniform(random or np.random.default_rng(), len(part), width, part.device)
        parts.append(policy.sample(part, width, decoding, noise))
    return Utterances.cat(parts).trimmed()


def _search(
    policy: Policy, context: Context, decoding: Decoding, width: int, backward: Policy | None
) -> Utterances:
    wanted = decoding.beam if decoding.rerank else 1
    replies, scores = beam_search(policy, policy.start(context), len(context), decoding.beam, width, wanted)
    if decoding.rerank:
        if backward is None:
            raise ValueError("Reranking needs a backward model.")
        # MMI-bidi, from Li et al. 2016: log p(reply | context) + weight * log p(last turn | reply).
        asked = context.converted(policy.vocabulary, backward.vocabulary).repeat(wanted)
        said = backward.vocabulary.convert(replies, policy.vocabulary)
        for rows in asked.parts(RERANKED_ROWS):
            scores.view(-1)[rows] += (
                decoding.rerank * backward_log_probs(backward, asked[rows], said[rows])[0]
            )
    return replies[torch.arange(len(context), device=context.device) * wanted + scores.argmax(1)]
