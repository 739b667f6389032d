"""The PettingZoo environment, assembled as the Gymnasium ones are. PettingZoo is an optional dependency."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rejoinder.errors import RejoinderError
from rejoinder.jobs.environments import make
from rejoinder.rewards.mixture import Term
from rejoinder.storage.model import Model

if TYPE_CHECKING:
    from rejoinder.envs.turn_taking import TurnTakingEnv


def aec_env(
    model: Model | str | Path, reward: str | Term | Sequence[str | Term] = "length", **options: Any
) -> "TurnTakingEnv":
    """Takes the options of rejoinder/Dialogue-v0, but no partner. `turns` counts both agents' turns."""
    if find_spec("pettingzoo") is None:
        raise RejoinderError('This needs PettingZoo. In the checkout, run: pip install ".[pettingzoo]"')
    if options.get("partner") is not None:
        raise RejoinderError("In the PettingZoo environment both sides are agents, so it takes no partner.")
    from rejoinder.envs.turn_taking import TurnTakingEnv

    return TurnTakingEnv(make("dialogue", model, reward, **options))
