"""Greedy, sampled and beam decoding over a policy's `step`: one Python iteration a token for the whole batch.

Finished rows are dropped as they finish. Sampling reads its randomness from a tensor with one entry a row
and position, so a row's reply does not depend on the rows beside it.
"""

from collections.abc import Container
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rejoinder.agents.choices import top
from rejoinder.agents.cuda_graphs import recorded
from rejoinder.agents.softmax import NEVER
from rejoinder.corpora.utterances import END, PAD, START, Utterances
from rejoinder.settings.decoding import Decoding

if TYPE_CHECKING:
    from rejoinder.agents.policy import Policy

STRIDE = 8
"""A GPU writes this many tokens before the host looks at which rows have finished."""
IDLE_ROWS = 512
"""It steps this many rows as fast as one, so it drops finished rows only from larger batches."""
CUT_OFF = -1e4
"""Added to the score of a beam that reaches the length cap. It has not paid for an end token, and would
otherwise beat the replies that have."""


class State(dict[str, Tensor]):
    """Named tensors whose first axis is the row, so that beams and completions can pick rows."""

    def rows(self, rows: Tensor) -> "State":
        return State({name: tensor.index_select(0, rows) for name, tensor in self.items()})

    def without(self, names: Container[str]) -> "State":
        return State({name: tensor for name, tensor in self.items() if name not in names})

    def first(self, rows: int) -> "State":
        return State({name: tensor[:rows] for name, tensor in self.items()})


@torch.no_grad()
def extend(
    policy: "Policy",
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
    policy: "Policy", state: State, contexts: int, beams: int, width: int, wanted: int = 1
) -> tuple[Utterances, Tensor]:
    """Each context's `wanted` likeliest replies, best first: [contexts * wanted] and their log-probabilities
    [contexts, wanted]. Where fewer exist, the rest score minus infinity.

    Repeating oneself can be so likely that no beam ever ends. Such a context is searched again, with each
    pair of tokens allowed only once. A single beam stays plain greedy decoding.
    """
    tokens, scores = search_once(policy, state, contexts, beams, width, wanted, repeats=True)
    stuck = (scores[:, 0] <= CUT_OFF).nonzero()[:, 0]
    if len(stuck) and beams > 1:
        again, better = search_once(
            policy, state.rows(stuck), len(stuck), beams, width, wanted, repeats=False
        )
        found = better[:, 0] > NEVER
        tokens[stuck[found]], scores[stuck[found]] = again[found], better[found]
    tokens = tokens.flatten(0, 1)
    return Utterances(tokens, (tokens != PAD).sum(1).clamp(min=1)), scores


def search_once(
    policy: "Policy", state: State, contexts: int, beams: int, width: int, wanted: int, repeats: bool
) -> tuple[Tensor, Tensor]:
    """Tokens [contexts, wanted, width] and their scores. Without `repeats`, no pair of tokens comes twice."""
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
            scores, parent, token = policy.output.best(features, first, scores, beams * (1 if repeats else 3))
        stride = paths.shape[1]
        paths = paths.take_along_dim(parent[:, :, None], 1)
        paths[:, :, position] = token
        if not repeats:
            scores, kept = top(scores.masked_fill(_repeats_a_pair(paths[:, :, : position + 1]), NEVER), beams)
            parent, token = parent.gather(1, kept), token.gather(1, kept)
            paths = paths.take_along_dim(kept[:, :, None], 1)
        finished = token == END
        if position == width - 1:
            scores, finished = scores + CUT_OFF * ~finished, torch.ones_like(finished)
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
    return best, best_scores


def _repeats_a_pair(paths: Tensor) -> Tensor:
    """[contexts, paths, tokens] -> [contexts, paths]: whether the last two tokens came together before."""
    return ((paths[..., :-2] == paths[..., -2:-1]) & (paths[..., 1:-1] == paths[..., -1:])).any(2)
