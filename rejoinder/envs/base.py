"""What the batched environments share.

They are vector environments over tensors. Rows are never reset by themselves: stepping a finished row
ignores its action and pays nothing, and `reset` starts all rows afresh.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from rejoinder.agents.partners import Partner
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import END, PAD, UNKNOWN, Utterances
from rejoinder.envs.prompts import Drawn, Prompts
from rejoinder.envs.rollout import Rollout
from rejoinder.errors import RejoinderError
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime import ranks

OBSERVED_TURNS = 4

Observation = dict[str, Tensor]
Transition = tuple[Observation, Tensor, Tensor, Tensor, dict[str, Any]]


class EnvError(RejoinderError, ValueError):
    """An action or an option that the environment cannot take."""


class BatchedEnv(VectorEnv, ABC):
    metadata = {"autoreset_mode": AutoresetMode.DISABLED, "render_modes": ["ansi"]}  # noqa: RUF012
    span: ClassVar[str]
    """What one action is: "token" or "utterance"."""

    references: Utterances
    """[num_envs]: the real replies to the prompts."""

    def __init__(
        self,
        mixture: Mixture,
        prompts: Prompts | None,
        count: int,
        max_tokens: int,
        group: int = 1,
        labels: Sequence[str] = (),
    ) -> None:
        """Each of `count` prompts starts `group` adjacent rows. Under torchrun, each rank takes a share."""
        self.mixture, self.prompts, self.count, self.group = mixture, prompts, count, group
        self.vocabulary, self.max_tokens, self.labels = mixture.vocabulary, max_tokens, tuple(labels)
        self.share = ranks.share(count) if prompts is not None else slice(0, count)
        self.num_envs = (self.share.stop - self.share.start) * group

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        options = options or {}
        if not torch.as_tensor(options.get("reset_mask", True)).all():
            raise EnvError("The rows of a batch start together, so a reset_mask must be true for all.")
        super().reset(seed=seed)
        self._start(options)
        return self._observe(), {}

    @property
    def episodes(self) -> int:
        """In one batch, over all ranks."""
        return self.count * self.group

    def _draw(self, partners: Sequence[Partner]) -> Partner | None:
        """One partner plays a whole batch, so that its replies are worked out together."""
        return (
            partners[int(self.np_random.integers(len(partners))) if len(partners) > 1 else 0]
            if partners
            else None
        )

    def _prompted(self, options: dict[str, Any]) -> Context:
        """This rank's rows' prompts. options["context"] gives them in place of drawing them."""
        if "context" in options:
            context = options["context"]
            drawn = Drawn(context, Utterances.blank(len(context), 1, context.device))
        elif self.prompts is None:
            raise EnvError('This environment has no prompts; pass options={"context": ...}.')
        else:
            drawn = self.prompts.draw(self.count, self.np_random)
        if len(drawn.context) != self.count:
            raise EnvError(f"Got {len(drawn.context)} contexts for {self.count} prompts.")
        self.device = drawn.context.device
        chosen = torch.arange(self.count, device=self.device)[self.share].repeat_interleave(self.group)
        self.references = drawn.references[chosen]
        return drawn.context[chosen]

    @property
    @abstractmethod
    def rows(self) -> Tensor:
        """Those whose episodes are still going."""

    @property
    @abstractmethod
    def context(self) -> Context:
        """What their next replies answer. The observation is a fixed-size view of it."""

    @abstractmethod
    def _start(self, options: dict[str, Any]) -> None: ...

    @abstractmethod
    def _observe(self) -> Observation: ...

    @abstractmethod
    def rollout(self) -> Rollout:
        """The record of the episodes that have just ended."""

    def _actions(self, actions: Any) -> Tensor:
        """As ids; the special tokens, but for END, count as unknown words."""
        if not hasattr(self, "references"):
            raise ResetNeeded("Call reset() before step().")
        try:
            given = torch.as_tensor(actions, device=self.device)
        except (TypeError, ValueError, RuntimeError):
            given = torch.tensor(torch.nan)
        ids = given.long()
        if ((ids != given) | (ids < 0) | (ids >= len(self.vocabulary))).any():
            raise EnvError(
                f"Actions are whole numbers from 0 to {len(self.vocabulary) - 1}, not {actions!r:.200}."
            )
        return ids.masked_fill(ids < END, UNKNOWN)

    def _seen(self, context: Context) -> Observation:
        history = F.pad(context.history, (OBSERVED_TURNS, 0), value=ABSENT)[:, -OBSERVED_TURNS:]
        tokens = self._said(context, history.flatten(), self.max_tokens)
        return {"history": tokens.view(len(context), -1), "label": context.label[:, None] + 1}

    def _said(self, context: Context, index: Tensor, width: int) -> Tensor:
        turns = context.said(index).fit(width)
        tokens = turns.tokens.masked_fill(~turns.mask | (index == ABSENT)[:, None], PAD)
        return tokens.masked_fill(tokens >= len(self.vocabulary), UNKNOWN)

    def _ids(self, size: int) -> spaces.Box:
        return spaces.Box(0, len(self.vocabulary) - 1, (size,), np.int64)

    def _observed_spaces(self) -> dict[str, spaces.Space[Any]]:
        label = spaces.Box(0, max(1, len(self.labels)), (1,), np.int64)
        return {"history": self._ids(OBSERVED_TURNS * self.max_tokens), "label": label}

    # Spaces are built on request: the trainers never ask, and batching them is slow.
    @cached_property
    def single_observation_space(self) -> spaces.Dict:  # type: ignore[override]
        return spaces.Dict(self._observed_spaces())

    @cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)
