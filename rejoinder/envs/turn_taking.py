"""The dialogue environment as a PettingZoo AEC environment, in which each side is an agent of its own."""

from copy import deepcopy
from typing import Any

from gymnasium import spaces
from gymnasium.error import ResetNeeded
from pettingzoo import AECEnv

from rejoinder.envs.game_env import GameEnv
from rejoinder.envs.single import Arrays, SingleEnv, arrays_of


class TurnTakingEnv(AECEnv):
    """A turn's reward goes to its speaker.

    In a dialogue, speaker_0 answers the prompt, and whoever ends it early bears the cost. Both see the same
    observation, whose label is the one asked of whoever speaks next. In a task the agents are its roles, each
    of which sees its own brief and gets its own outcome.
    """

    metadata = {"name": "rejoinder_dialogue_v0", "render_modes": ["ansi"], "is_parallelizable": False}  # noqa: RUF012

    def __init__(self, dialogue: SingleEnv) -> None:
        """`dialogue` has no partner, so that its steps go round the sides."""
        super().__init__()
        self.dialogue, self.render_mode, self.vocabulary = dialogue, dialogue.render_mode, dialogue.vocabulary
        self.game = dialogue.batched if isinstance(dialogue.batched, GameEnv) else None
        self.possible_agents = list(self.game.roles) if self.game else ["speaker_0", "speaker_1"]
        self.agents: list[str] = []
        # Copies, so that seeding one agent's space leaves the other's alone.
        self.observation_spaces = {
            agent: deepcopy(dialogue.observation_space) for agent in self.possible_agents
        }
        self.action_spaces = {agent: deepcopy(dialogue.action_space) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._observation, _ = self.dialogue.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        self.agent_selection = self.game.games.speaker(0) if self.game else self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> Arrays:
        if self.game:
            return arrays_of(self.game.observed_by([agent]))
        return {key: value.copy() for key, value in self._observation.items()}

    def step(self, action: Any) -> None:
        if not self.agents:
            raise ResetNeeded("Call reset() before step().")
        speaker = self.agent_selection
        if self.terminations[speaker]:
            return self._was_dead_step(action)
        self._observation, reward, ended, _, info = self.dialogue.step(action)
        self.agent_selection = self.agents[(self.agents.index(speaker) + 1) % len(self.agents)]
        outcomes = dict(zip(self.agents, info.pop("outcomes", ()), strict=False))
        self.infos[speaker] = info
        if ended:
            self.terminations = dict.fromkeys(self.agents, True)
            shared = {key: info[key] for key in ("stop", "game") if key in info}
            self.infos = {agent: own | shared for agent, own in self.infos.items()}
        self.rewards = dict.fromkeys(self.agents, 0.0) | outcomes | {speaker: reward}
        self._cumulative_rewards[speaker] = 0.0
        self._accumulate_rewards()

    def render(self) -> Any:
        return self.dialogue.render()

    def close(self) -> None:
        self.dialogue.close()
