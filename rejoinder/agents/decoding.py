"""Greedy, sampled and beam decoding: one Python iteration a token for the whole batch.

Finished rows are dropped as they finish. Sampling reads its randomness from a tensor with one entry a row
and position, so a row's reply does not depend on the rows beside it.
"""

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents.cuda_graphs import recorded
from rejoinder.agents.policy import Policy, State
from rejoinder.agents.recurrent.softmax import NEVER
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import END, PAD, START, Utterances
from rejoinder.settings.decoding import Decoding

ROWS = 2048
"""Decoding holds at most this many rows at once, counting each beam."""
STRIDE = 8
"""A GPU writes this many tokens before the host looks at which rows have finished."""
IDLE_ROWS = 512
"""It steps this many rows as fast as one, so it drops finished rows only from larger batches."""


def uniform(random: np.random.Generator, rows: int, tokens: int, device: torch.device) -> Tensor:
    """[rows, tokens, 2]: the randomness for sampling `rows` replies."""
    return torch.from_numpy(random.random((rows, tokens, 2), dtype=np.float32)).to(device)


@torch.no_grad()
def extend(
    policy: Policy,
    state: State,
    prefixes: Utterances,
    decoding: Decoding,
    noise: Tensor | None = None,
    forced: Utterances | None = None,
) -> Utterances:
    """Finishes `prefixes`, up to their width. `state` has read all but the last token of each.

    Rows copy their tokens from `forced` for as long as it lasts.
    """
    tokens, lengths, width = prefixes.tokens.clone(), prefixes.lengths.clone(), prefixes.width
    rows, position = torch.arange(len(prefixes), device=tokens.device), prefixes.lengths
    token = torch.where(position > 0, tokens[rows, position - 1], START)

    @torch.inference_mode()
    def choose(state: State, token: Tensor, position: Tensor) -> tuple[Tensor, State]:
        features, state = policy.step(state, token)
        if noise is None:
            token = policy.output.best(features, position == 0, torch.zeros_like(rows)[:, None], 1)[2][:, 0]
        else:
            token = policy.output.sample(features, position == 0, decoding, noise[rows, position])
        if forced is not None:
            token = torch.where(position < forced.lengths[rows], forced.tokens[rows, position], token)
        return token, state

    def going() -> Tensor:
        return (token != END) & (position < width)

    def in_place() -> None:
        live, at = going(), position.clamp(max=width - 1)
        chosen, after = choose(state, token, at)
        tokens[rows, at] = chosen.where(live, tokens[rows, at])
        token.copy_(chosen.where(live, END))
        position.add_(live)
        for name in (name for name in after if after[name] is not state[name]):
            state[name].copy_(after[name])

    replayed = policy.replayable and not tokens.is_cpu and decoding.top_p == 1
    while True:
        kept = going().nonzero()[:, 0]
        # Replaying writes in place, so it always takes copies.
        if replayed or not 0 < len(kept) == len(rows):
            lengths[rows] = position
            if not len(kept):
                return Utterances(tokens, lengths)
            rows, position, token, state = rows[kept], position[kept], token[kept], state.rows(kept)
        if replayed:
            step = recorded(in_place, tokens.device)
            while going().sum() > (len(rows) // 4 if len(rows) > IDLE_ROWS else 0):
                for _ in range(STRIDE):
                    step()
        else:
            token, state = choose(state, token, position)
            tokens[rows, position] = token
            position = position + 1


@torch.no_grad()
def beam_search(
    policy: Policy, state: State, contexts: int, beams: int, width: int, wanted: int = 1
) -> tuple[Utterances, Tensor]:
    """Each context's `wanted` likeliest replies, best first: [contexts * wanted] and their log-probabilities
    [contexts, wanted]. Where fewer exist, the rest score minus infinity."""
    device = policy.device
    rows = torch.arange(contexts, device=device)
    best = torch.full((contexts, wanted, width), PAD, device=device)
    best_scores = torch.full((contexts, wanted), NEVER, device=device)
    # Each context starts with one path, which the first step branches into beams.
    paths, scores = torch.full((contexts, 1, width), PAD, device=device), best_scores.new_zeros(contexts, 1)
    token = torch.full_like(scores, START, dtype=torch.long)
    shared = State({name: state[name] for name in policy.shared if name in state})
    for position in range(width):
        with torch.inference_mode():
            features, state = policy.step(State(state | shared), token.flatten())
            first = torch.full((len(features),), position == 0, device=device)
            scores, parent, token = policy.output.best(features, first, scores, beams)
        stride = paths.shape[1]
        paths = paths.take_along_dim(parent[:, :, None], 1)
        paths[:, :, position] = token
        finished = (token == END) | (position == width - 1)
        pooled, kept = torch.cat([best_scores[rows], scores.masked_fill(~finished, NEVER)], 1).topk(wanted)
        best_scores[rows] = pooled.to(best_scores.dtype)
        best[rows] = torch.cat([best[rows], paths], 1).take_along_dim(kept[:, :, None], 1)
        scores = scores.masked_fill(finished, NEVER)
        # Scores only fall, so a context is done once no live beam is above its worst wanted reply.
        going = (scores.amax(1) > pooled[:, -1]).nonzero()[:, 0]
        if not len(going):
            break
        state = state.without(shared).rows((going[:, None] * stride + parent[going]).flatten())
        shared = shared if len(going) == len(rows) else shared.rows(going)
        rows, scores, token, paths = rows[going], scores[going], token[going], paths[going]
    tokens = best.flatten(0, 1)
    return Utterances(tokens, (tokens != PAD).sum(1).clamp(min=1)), best_scores


def backward_log_probs(backward: Policy, context: Context, replies: Utterances) -> tuple[Tensor, Tensor]:
    """log p(last turn | reply) under a backward model, and the last turn's length; each [rows]."""
    last = context.last()
    return backward.log_probs(Context.after(replies), last).sum(1), last.lengths


@torch.no_grad()
def choose_labels(policy: Policy, context: Context, noise: Tensor | None = None) -> Context:
    """Fills in missing labels from the policy's next-label model: the likeliest, or by `noise` [rows]."""
    if not policy.labels or (context.label != ABSENT).all():
        return context
    shares = policy.label_log_probs(policy.start(context)).exp()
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
    size = max(1, ROWS // (decoding.beam if decoding.decode == "beam" else 4 if decoding.reshapes else 1))
    parts = [Utterances.blank(0, width, context.device)]
    for start in range(0, len(context), size):
        part = context[start : start + size]
        if decoding.decode == "beam":
            parts.append(_search(policy, part, decoding, width, backward))
            continue
        noise = None
        if decoding.decode == "sample":
            noise = uniform(random or np.random.default_rng(), len(part), width, part.device)
        blank = Utterances.blank(len(part), width, part.device)
        parts.append(extend(policy, policy.start(part), blank, decoding, noise))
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
        scores += decoding.rerank * backward_log_probs(backward, context.repeat(wanted), replies)[0].view_as(
            scores
        )
    return replies[torch.arange(len(context), device=context.device) * wanted + scores.argmax(1)]
