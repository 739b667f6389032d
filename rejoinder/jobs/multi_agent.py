"""The PettingZoo environment, assembled as the Gymnasium ones are. PettingZoo is an optional dependency."""

from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rejoinder.errors import RejoinderError
from rejoinder.jobs.environments import make
from rejoinder.rewards.catalogue import Rewards
from rejoinder.storage.model import ModelSource, open_model

if TYPE_CHECKING:
    from rejoinder.envs.turn_taking import TurnTakingEnv


def aec_env(model: ModelSource, reward: Rewards | None = None, **options: Any) -> "TurnTakingEnv":
    """Takes the options of rejoinder/Dialogue-v0, but no partner or role. `turns` counts both agents'."""
    if find_spec("pettingzoo") is None:
        raise RejoinderError('This needs PettingZoo. In the checkout, run: pip install ".[pettingzoo]"')
    if options.get("partner") is not None or options.get("role"):
        raise RejoinderError(
            "In the PettingZoo environment both sides are agents, so it takes no partner or role."
        )
    from rejoinder.envs.turn_taking import TurnTakingEnv

    model = open_model(model, options.get("device", "cpu"))
    return TurnTakingEnv(
        make("dialogue", replace(model, card=replace(model.card, role=None)), reward, **options)
    )
