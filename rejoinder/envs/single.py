"""A batch of one as an ordinary Gymnasium environment over NumPy arrays, for outside tools."""

from math import isnan
from typing import Any

import gymnasium
import numpy as np

from rejoinder.envs.base import BatchedEnv, EnvError, Observation
from rejoinder.errors import unknown
from rejoinder.metrics.endings import Stop

Arrays = dict[str, np.ndarray]


class SingleEnv(gymnasium.Env[Any, Any]):
    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, batched: BatchedEnv, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise unknown("render mode", str(render_mode), self.metadata["render_modes"])
        self.batched, self.render_mode, self.vocabulary = batched, render_mode, batched.vocabulary
        self.observation_space, self.action_space = (
            batched.single_observation_space,
            batched.single_action_space,
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        super().reset(seed=seed)
        self.batched.np_random = self.np_random
        return arrays_of(self.batched.reset(options=options)[0]), {}

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        """Where a reply was scored, info["terms"] holds each raw term that applied to it. At the end,
        info["stop"] says why, and in a task info["game"] is the whole game."""
        ids = np.array(action)
        if ids.shape != self.action_space.shape:
            raise EnvError(f"The action {action!r} is not in {self.action_space}.")
        observation, reward, terminated, _, batch_info = self.batched.step(ids[None])
        info: dict[str, Any] = {}
        if "terms" in batch_info:
            info["terms"] = {
                name: value for name, term in batch_info["terms"].items() if not isnan(value := term.item())
            }
        if terminated.item() and "stop" in batch_info:
            info["stop"] = Stop(batch_info["stop"].item()).name.lower()
        if "games" in batch_info:
            info |= {"game": batch_info["games"][0], "outcomes": batch_info["outcomes"][0].tolist()}
        return arrays_of(observation), reward.item(), bool(terminated), False, info

    def render(self) -> Any:
        frames = self.batched.render() if self.render_mode == "ansi" else None
        return frames[0] if frames else None


def arrays_of(observation: Observation) -> Arrays:
    return {key: value[0].cpu().numpy().copy() for key, value in observation.items()}
