"""Per-token action values from Monte Carlo completions (Yu et al. 2017; Kawano et al. 2019, section 4.1).

Each context is encoded once and each reply read once. All prefixes then continue together from the
decoder's cached states, a bounded number of rows at a time.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.agents.decoding import uniform
from rejoinder.agents.policy import Policy
from rejoinder.agents.stepping import State, extend
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import PAD, START, Utterances
from rejoinder.rewards.mixture import Mixture
from rejoinder.settings.decoding import Decoding

ROWS = 4096


@torch.no_grad()
def action_values(
    policy: Policy,
    mixture: Mixture,
    context: Context,
    replies: Utterances,
    totals: Tensor,
    completions: int,
    decoding: Decoding,
    random: np.random.Generator,
) -> Tensor:
    """[rows, width]: the expected reward once each token is chosen, replies being cut off at their width.

    `totals` [rows] are the replies' own rewards, which is the value of each one's last token.
    """
    values = torch.zeros_like(replies.tokens, dtype=totals.dtype).scatter_(
        1, replies.lengths[:, None] - 1, totals[:, None]
    )
    previous = F.pad(replies.tokens, (1, 0), value=START)
    limit = max(1, min(ROWS, 2 * policy.batch_rows) // (8 if decoding.reshapes else 1) // completions)
    waiting: list[tuple[Tensor, Tensor, State]] = []

    def flush() -> None:
        rows, times = (torch.cat([entry[part] for entry in waiting]) for part in (0, 1))  # type: ignore[misc]
        states = State({name: torch.cat([entry[2][name] for entry in waiting]) for name in waiting[0][2]})
        waiting.clear()
        for part in torch.arange(len(rows), device=rows.device).split(limit):
            each = part.repeat_interleave(completions)
            prefixes = Utterances(replies.tokens[rows[each]], times[each] + 1)
            prefixes.tokens.masked_fill_(~prefixes.mask, PAD)
            noise = uniform(random, len(each), replies.width, rows.device)
            finished = extend(policy, states.rows(each), prefixes, decoding, noise)
            rewards = mixture(context[rows[each]], finished.trimmed()).total
            values[rows[part], times[part]] = rewards.view(-1, completions).mean(1)

    longest_first = replies.lengths.argsort(descending=True, stable=True)
    state = policy.start(context).rows(longest_first)
    for time, size in enumerate(replies.trimmed().mask.sum(0).tolist()[1:]):
        rows = longest_first[:size]
        state = policy.step(state.first(size), previous[rows, time])[1]
        waiting.append((rows, torch.full_like(rows, time), state))
        if sum(len(entry[0]) for entry in waiting) >= limit:
            flush()
    if waiting:
        flush()
    return values
