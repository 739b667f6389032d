import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from rejoinder import RejoinderError
from rejoinder.corpora.utterances import END
from rejoinder.jobs.environments import make
from rejoinder.jobs.multi_agent import aec_env

IDS = ["rejoinder/Token-v0", "rejoinder/Dialogue-v0"]


def said(env, text):
    ids = [*env.vocabulary.ids(text.split()), END]
    return np.pad(ids, (0, 6 - len(ids)))


@pytest.mark.parametrize("name", IDS)
def test_standard_wrappers(name, ncm):
    env = gymnasium.make(name, model=ncm, reward="length(target=50)=2", max_tokens=4, render_mode="ansi")
    env = wrappers.TransformReward(
        wrappers.FlattenObservation(wrappers.RenderCollection(env)), lambda reward: 10 * reward
    )
    env = wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(env, 50)))
    observation, _ = env.reset(seed=0)
    assert np.array_equal(observation, env.reset(seed=0)[0])
    env.action_space.seed(0)
    ended, lengths = False, []
    while not ended:
        observation, _, ended, truncated, info = env.step(env.action_space.sample())
        assert observation in env.observation_space and not truncated
        lengths += info.get("terms", {}).values()
    assert info["episode"]["r"] == pytest.approx(20 * sum(lengths)) and sum(lengths) > 0
    assert env.render()[-1].startswith("A: ")


@pytest.mark.parametrize("name", IDS)
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_make_vec_resets_each_row_by_itself(name, mode, hred):
    vector = gymnasium.make_vec(
        name, 2, mode, model=str(hred), reward=["length", "repetition=0.5"], max_tokens=3
    )
    envs = wrappers.vector.RecordEpisodeStatistics(vector)
    observations, _ = envs.reset(seed=0)
    assert not np.array_equal(*observations["history"])
    envs.action_space.seed(0)
    for _ in range(8):
        observations, *_ = envs.step(envs.action_space.sample())
        assert observations in envs.observation_space
    assert len(envs.return_queue) >= 4 and max(envs.return_queue) > 0
    envs.close()


def test_an_unknown_render_mode_is_refused(hred):
    with pytest.raises(RejoinderError, match="Unknown render mode 'human'"):
        make("token", hred, render_mode="human")


def test_a_function_can_be_the_partner(hred):
    heard = []
    env = gymnasium.make(
        IDS[1],
        model=hred,
        partner=lambda turns: heard.append(turns) or "Zyzzyva!",
        max_tokens=6,
        render_mode="ansi",
    )
    env.reset(seed=0)
    env.step(said(env.unwrapped, "what time is it"))
    assert heard[0][-1].lower() == "what time is it" and env.render().lower().endswith("zyzzyva!")


@pytest.mark.filterwarnings("ignore::UserWarning")  # its advice for Box observations
def test_pettingzoo_accepts_the_adapter(ncm):
    checks = pytest.importorskip("pettingzoo.test")
    checks.api_test(aec_env(ncm, max_tokens=6, turns=5, render_mode="ansi"), num_cycles=20)
    checks.seed_test(lambda: aec_env(ncm, max_tokens=6), num_cycles=5)


def test_each_agent_is_paid_for_its_own_turns(hred):
    pytest.importorskip("pettingzoo")
    env = aec_env(hred, "length(target=4)", max_tokens=6, turns=9)
    env.reset(seed=0)
    script, earned = ["the", "what time is it", "you are", "ok"], {"speaker_0": [], "speaker_1": []}
    for agent in env.agent_iter():
        _, reward, ended, _, info = env.last()
        earned[agent].append(reward)
        assert not ended or info["stop"] == "dull"
        env.step(None if ended else said(env, script.pop(0)))
    assert earned == {"speaker_0": [0, 0.25, 0.5], "speaker_1": [0, 1.0, 0.25]}
    with pytest.raises(RejoinderError, match="no partner"):
        aec_env(hred, partner=hred)


MANUAL = (Path(__file__).parents[2] / "docs" / "environments.md").read_text()


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", MANUAL, re.S), ids=lambda code: len(code))
def test_the_manual_runs(code, ncm, capsys):
    if "aec_env" in code:
        pytest.importorskip("pettingzoo")
    exec(code.replace('"runs/pretrained"', repr(str(ncm))), {})
    assert capsys.readouterr().out
