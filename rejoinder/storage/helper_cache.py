"""Where helper models are kept. Each is named by a digest of all that it was made from, so a changed
corpus, vocabulary or setting can never find an old one."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from rejoinder.corpora.cache import cache_folder
from rejoinder.corpora.examples import Examples
from rejoinder.errors import RejoinderError
from rejoinder.runtime import ranks
from rejoinder.runtime.files import copy_folder, digest, remove, write_json
from rejoinder.runtime.outputs import HELPER, JOB, RUN, SWEEP, purpose
from rejoinder.runtime.seeds import seed_for
from rejoinder.runtime.tensors import is_whole, save_tensors
from rejoinder.runtime.terminal import log
from rejoinder.runtime.workspace import CHECKPOINT, workspace
from rejoinder.settings.model import Architecture
from rejoinder.settings.pretrain import Schedule
from rejoinder.storage.model import WEIGHTS, load_weights
from rejoinder.trainers.batches import BatchSampler
from rejoinder.trainers.objectives import Objective
from rejoinder.trainers.supervised import SupervisedTrainer

HELPERS = "helpers"

N = TypeVar("N", bound=nn.Module)


class TrainingSet(NamedTuple):
    examples: Examples
    turns: np.ndarray
    held_out: tuple[Examples, np.ndarray]
    objective: Objective


class HelperCache:
    def __init__(self, models: Sequence[Path], trains: bool = True) -> None:
        """Looks beside each of `models`. New helpers go to the first one's run, or else inside it."""
        runs = [model.resolve().parent for model in models if purpose(model.resolve().parent) in (RUN, SWEEP)]
        homes = [*runs[:1], *models] if runs[:1] == [models[0].resolve().parent] else [*models]
        writable = [home for home in homes if os.access(home, os.W_OK)]
        self.folders = [home / HELPERS for home in (*writable[:1], cache_folder(), *models, *runs)]
        self.trains = trains
        self.used: set[Path] = set()

    def get(
        self,
        name: str,
        source: Mapping[str, Any],
        plan: tuple[Architecture, Schedule],
        build: Callable[[], N],
        training_set: Callable[[N], TrainingSet],
    ) -> N:
        """The helper `name`, trained now unless it was made from the same `source` and `plan` before."""
        job = {"helper": name, **source, "architecture": plan[0].record(), "schedule": asdict(plan[1])}
        folder = f"{name}-{digest(job)}"
        with torch.random.fork_rng([]):
            torch.manual_seed(seed_for(name))
            network = build()

        def find() -> Path:
            for path in (home / folder for home in self.folders):
                if _is_ready(path):
                    return path
            if not self.trains:
                raise RejoinderError(f"The helper model {name} has not been trained yet.")
            path, (examples, turns, held_out, objective) = self.folders[0] / folder, training_set(network)
            if (path / HELPER).exists() and not is_whole(path / WEIGHTS):
                log.warning("%s is damaged, so it is trained again.", path)
                remove(path)
            with workspace(path, HELPER, job, overwrite=True, reuse=True, wait=True) as needed:
                if needed:
                    batches = BatchSampler(
                        examples, turns, plan[1].batch_tokens, plan[0].context_turns, seed_for(name)
                    )
                    with torch.enable_grad(), torch.autocast(examples.device.type, enabled=False):
                        SupervisedTrainer(network, objective, batches, held_out, plan[1]).train(path, name)
                    save_tensors(path / WEIGHTS, network.state_dict())
                    write_json(path / HELPER, {"job": job})
            return path

        path = ranks.first_only(find)
        self.used.add(path)
        load_weights(network, path / WEIGHTS)
        return network

    def hand_on(self, model: Path) -> None:
        """Gives a new model the helpers that were used, so that they need not be trained again."""
        for path in self.used:
            if path.parent not in HelperCache([model]).folders:
                copy_helper(path, model)


def copy_helper(helper: Path, home: Path) -> None:
    if not _is_ready(target := home / HELPERS / helper.name):
        copy_folder(helper, [WEIGHTS, HELPER], target)


def _is_ready(helper: Path) -> bool:
    """A checkpoint or a job beside the weights means that its training has yet to end."""
    unfinished = any((helper / name).exists() for name in (JOB, CHECKPOINT))
    return (helper / HELPER).exists() and is_whole(helper / WEIGHTS) and not unfinished
