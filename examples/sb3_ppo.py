"""Stable-Baselines3's PPO learns to use short words in the token environment. Needs the `sb3` extra.

    python examples/sb3_ppo.py MODEL

MODEL supplies the vocabulary and the prompts. The policy is SB3's own and starts from nothing, so it raises
the reward without learning English.
"""

import sys

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import rejoinder


def short_words(history: list[str], reply: str) -> float:
    words = reply.split()
    return sum(len(word) <= 4 for word in words) / max(1, len(words))


def main(model: str, steps: int = 4096) -> tuple[float, float]:
    """The mean reward before and after."""
    reward = rejoinder.Term("short-words", 1.0, rejoinder.TextReward(short_words))
    env = Monitor(gymnasium.make("rejoinder/Token-v0", model=model, reward=reward, max_tokens=2))
    agent = PPO("MultiInputPolicy", env, n_steps=256, n_epochs=4, learning_rate=3e-3, seed=0, device="cpu")
    before, _ = evaluate_policy(agent, env, 150, deterministic=False)
    after, _ = evaluate_policy(agent.learn(steps), env, 150, deterministic=False)
    return before, after


if __name__ == "__main__":
    print("Mean reward: {:.2f} before, {:.2f} after.".format(*main(sys.argv[1])))
