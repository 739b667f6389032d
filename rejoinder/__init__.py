"""Train dialogue agents with reinforcement learning.

Importing this registers the Gymnasium environments. Everything else is loaded on first use, because
importing torch takes over a second.
"""

from importlib import import_module
from typing import Any

from rejoinder.registration import register_environments

_EXPORTS = {
    "errors": ("RejoinderError", "Collapsed"),
    "settings.corpus": ("CorpusSettings",),
    "settings.decoding": ("Decoding",),
    "settings.evaluate": ("EvaluateSettings",),
    "settings.pretrain": ("PretrainSettings",),
    "settings.simulate": ("SimulateSettings",),
    "settings.train": ("TrainSettings",),
    "corpora.loading": ("load_corpus",),
    "corpora.context": ("Context",),
    "corpora.utterances": ("Utterances",),
    "corpora.vocabulary": ("Vocabulary",),
    "agents.policy": ("Policy",),
    "agents.stepping": ("State",),
    "rewards.base": ("Reward", "Partial", "Resources"),
    "rewards.mixture": ("Term",),
    "rewards.plugins": ("TextReward",),
    "envs.task": ("Task", "Outcome"),
    "jobs.check_task": ("check_task",),
    "storage.model": ("Model", "load_model"),
    "jobs.pretrain": ("pretrain",),
    "jobs.train": ("train",),
    "jobs.evaluate": ("evaluate",),
    "jobs.simulate": ("simulate",),
    "jobs.audit": ("audit",),
    "jobs.scoring": ("score",),
    "jobs.check_reward": ("check_reward",),
    "jobs.export": ("export",),
    "jobs.learn": ("learn",),
    "settings.learn": ("LearnSettings",),
    "experiments.run": ("run",),
    "jobs.multi_agent": ("aec_env",),
    "experiments.sweep": ("sweep",),
    "settings.sweep": ("SweepSettings",),
    "experiments.report": ("write_report",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rejoinder' has no attribute {name!r}")
    return getattr(import_module(f"rejoinder.{_HOMES[name]}"), name)


register_environments()
