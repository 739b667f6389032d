"""The `learn` job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rejoinder.agents.partners import label_index
from rejoinder.corpora.examples import pair_digests
from rejoinder.corpora.logs import Logged, read_logs
from rejoinder.errors import RejoinderError
from rejoinder.reports.dashboard import log_model
from rejoinder.runtime import ranks
from rejoinder.runtime.arguments import checks_arguments
from rejoinder.runtime.devices import choose_device
from rejoinder.runtime.files import checksum
from rejoinder.runtime.outputs import CARD
from rejoinder.runtime.seeds import random_for
from rejoinder.runtime.workspace import workspace
from rejoinder.settings.learn import LearnSettings
from rejoinder.storage.model import Model, ModelSource, load_model, open_model, save_model
from rejoinder.storage.provenance import trained_on
from rejoinder.trainers.offline import LoggedBatch, OfflineTrainer, reward_weights

HELD_OUT_PART = 10


@checks_arguments
def learn(
    model: ModelSource,
    logs: str | Path,
    out: str | Path,
    settings: LearnSettings | None = None,
    *,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    reuse: bool = False,
) -> Model:
    """Improves a model on a JSON Lines file of preference pairs or of scored replies, and saves it in `out`.
    A tenth of the lines are held out, and choose the weights to keep."""
    logs, out, settings = (
        Path(logs).expanduser(),
        Path(out).expanduser(),
        (settings or LearnSettings()).changed(),
    )
    settings.refuse_idle()
    ranks.join(where := choose_device(str(device)))
    start = open_model(model, where)
    if start.directory.resolve() == out.resolve():
        raise RejoinderError(f"--out must differ from {start.directory}, which this training reads.")
    lines = list(
        filter(
            None, read_logs(logs, settings.objective == "dpo", start.card.label_set if start.labels else None)
        )
    )
    if min(len(lines) - 1, settings.batch) < ranks.count():
        raise RejoinderError(
            f'{logs} has {len(lines)} usable lines, which is too few. A score is a "reward" or a "score".'
        )
    entries, tuned = (
        [entry for line in lines for entry in line],
        replace(start, policy=start.policy.frozen().to(where)),
    )
    for label in {entry.label for entry in entries if entry.label}:
        label_index(label, start.labels)
    weights = reward_weights(np.array([entry.score for entry in entries]), settings.temperature)
    if settings.objective == "weighted" and len({entry.score for entry in entries}) == 1:
        raise RejoinderError(
            f"Every reply in {logs} has the same score, so none is better. Use `pretrain --init`."
        )

    def batch(rows: np.ndarray) -> LoggedBatch:
        chosen = [entries[row] for row in rows]
        context = tuned.context([entry.history for entry in chosen], [entry.label for entry in chosen])
        replies = tuned.vocabulary.encode((text for entry in chosen for text in entry.replies), where)
        return LoggedBatch(context, replies, torch.tensor(weights[rows], dtype=torch.float32, device=where))

    job: dict[str, Any] = {
        "command": "train",
        "corpus": (digest := str(checksum(logs))),
        "model": start.fingerprint(),
        "terms": {},
    }
    job |= {"seed": settings.seed, "settings": settings.record()}
    with workspace(out, CARD, job, overwrite, reuse) as needed:
        if needed:
            trainer = OfflineTrainer(tuned.policy, batch, *_split(lines, start.policy.batch_rows), settings)
            trainer.train(out, out.name)
            earlier = (*start.card.earlier_jobs, start.card.job)
            card = replace(start.card, job=job, earlier_jobs=earlier, steps_kept=trainer.step, collapse=None)
            pairs = pair_digests((entry.history[-1], entry.replies[0]) for entry in entries if entry.history)
            result, read = (
                replace(tuned, directory=out, card=card),
                trained_on(start) | {digest: np.unique(pairs)},
            )
            ranks.first_only(lambda: save_model(result, read, start.supervised()))
            ranks.first_only(lambda: log_model(result))
    return load_model(out, where, policy=start.policy_class)


def _split(lines: Sequence[list[Logged]], most: int) -> tuple[np.ndarray, np.ndarray]:
    """The entries to train on, and those to hold out: whole lines, so that no dialogue is in both."""
    kept = random_for("held-out lines").permutation(len(lines))[
        : min(most, max(1, len(lines) // HELD_OUT_PART))
    ]
    held = np.isin(np.repeat(np.arange(len(lines)), list(map(len, lines))), kept)
    return np.flatnonzero(~held), np.flatnonzero(held)[:most]
