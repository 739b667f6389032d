"""Attention Seq2Seq against Joey NMT, as near to one architecture as the two allow.

Both have GRU stacks of one width and depth, Luong attention over the last two turns without input feeding,
one table for all words in and out, and a full softmax. Joey's encoder must be bidirectional, so each
direction is half as wide, which leaves it fewer weights. It reads the two turns as one source.
"""

import logging
from functools import cache, partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from benchmarks.baseline import END, PAD, START, padded
from benchmarks.peers import installed, precisions
from benchmarks.report import DEFAULTS, EQUAL
from benchmarks.supervised import PLAIN, trainer, updates
from benchmarks.timing import Side, Timing
from benchmarks.workload import Workload, weights
from rejoinder.agents.stepping import search_once
from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Batch
from rejoinder.corpora.utterances import Utterances
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.decoding import Decoding
from rejoinder.settings.model import Architecture

BEAM, CONTEXTS = 5, 64
ACCUMULATED, POOLED = (32, 128), 8
"""Joey takes each batch some rows at a time, as with its `batch_multiplier`, whichever number is faster. Its
rows come from so many batches, sorted by length, which leaves next to no padding."""


def joey_settings(shape: Architecture) -> dict[str, Any]:
    both = {"type": "recurrent", "rnn_type": "gru", "num_layers": shape.layers, "dropout": shape.dropout}
    both["embeddings"] = {"embedding_dim": shape.embedding}
    decoder = {"attention": "luong", "input_feeding": False, "hidden_dropout": shape.dropout}
    return {
        "tied_embeddings": True,
        "tied_softmax": shape.embedding == shape.width,
        "encoder": both | {"hidden_size": shape.width // 2, "bidirectional": True},
        "decoder": both | decoder | {"hidden_size": shape.width},
    }


def _joey(load: Workload, shape: Architecture) -> nn.Module:
    build_model = installed("joeynmt.model").build_model
    logging.getLogger("joeynmt.model").setLevel(logging.WARNING)
    specials = SimpleNamespace(lang_tags=[], sep_token=None)
    for index, name in enumerate(("unk", "pad", "bos", "eos")):
        vars(specials).update({f"{name}_token": f"<{name}>", f"{name}_id": index})
    words = [str(index) for index in range(len(load.data.vocabulary.words))]
    vocabulary = installed("joeynmt.vocabulary").Vocabulary(words, specials)
    model = build_model(joey_settings(shape), vocabulary, vocabulary)
    model.loss_function = ("crossentropy", 0.0)
    return model.to(load.device)


def _batch(load: Workload, batch: Batch, turns: int, training: bool) -> Any:
    def tensor(rows: list[list[int]]) -> torch.Tensor:
        ids = padded(rows, torch.device("cpu"))
        return torch.where(ids < START, 1 - ids, ids)  # Joey swaps the ids of padding and the unknown word

    sources = [list(chain(*history[-turns:])) or [END] for history in load.histories(batch.context)]
    targets = tensor([[START, *reply] for reply in load.ids(batch.replies)]) if training else None
    lengths, indices = torch.tensor([len(source) for source in sources]), torch.arange(len(sources))
    theirs = installed("joeynmt.batch").Batch(
        tensor(sources), lengths, None, targets, None, indices, load.device, 1, END, training
    )
    theirs.sort_by_src_length()
    return theirs


def _ratios(load: Workload, name: str, timings: dict[str, Timing], target: float) -> None:
    load.report.ratio(EQUAL, f"{name}, over Joey NMT", timings["ours, equal"], timings["Joey NMT"], target)
    load.report.ratio(DEFAULTS, f"{name}, over Joey NMT", timings["ours, defaults"], timings["Joey NMT"])


def seq2seq_training(load: Workload) -> None:
    shape, schedule = load.plan("seq2seq", **PLAIN)
    model = _joey(load, shape).train()
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    equal, default = trainer(load, shape, schedule), trainer(load, *load.plan("seq2seq"))

    @cache
    def batch(step: int) -> dict[int, list[Any]]:
        pool = [equal.batches.batch(step * POOLED + number)[0] for number in range(POOLED)]
        context, replies = (
            Context.cat([each.context for each in pool]),
            Utterances.cat([each.replies for each in pool]),
        )
        heard = context.pool.and_empty().lengths[context.history[:, -shape.context_turns :]].sum(1)
        order = (replies.lengths // 4 * 10_000 + heard).argsort()
        return {
            size: [
                _batch(load, Batch(context[p], replies[p]), shape.context_turns, True)
                for p in order.split(size)[POOLED // 2 :: POOLED]
            ]
            for size in (load.scaled(size) for size in ACCUMULATED)
        }

    def update(precision: str, size: int, step: int) -> float:
        tokens = sum(part.ntokens for part in batch(step)[size])
        optimiser.zero_grad()
        for part in batch(step)[size]:
            with mixed_precision(load.device, precision):
                loss = model(return_type="loss", **vars(part))[0]
            (loss / tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimiser.step()
        return tokens

    sides: dict[str, Side] = {"ours, defaults": updates(default), "ours, equal": updates(equal)}
    sides["Joey NMT"] = {
        f"{kind}, {size} rows": partial(update, kind, size) for kind in precisions(load) for size in batch(0)
    }
    timings = load.clock.race(sides, batch)
    load.report.timings(f"Seq2Seq updates of about {schedule.batch_tokens:,} reply tokens", "tokens", timings)
    load.report.note(
        f"weights: ours, defaults {weights(default.network)}; ours, equal {weights(equal.network)}; "
        f"Joey NMT {weights(model)}"
    )
    _ratios(load, "Seq2Seq training", timings, 2)


def seq2seq_beam(load: Workload) -> None:
    """Neither side may end a reply early, so both take as many steps as a real reply has tokens."""
    shape, _ = load.plan("seq2seq", **PLAIN)
    model, search = _joey(load, shape).eval(), installed("joeynmt.search").search
    steps, rows = round(load.mean_length), load.scaled(CONTEXTS)
    decoding = Decoding("beam", beam=BEAM, max_tokens=steps)
    prompts = cache(partial(load.prompts, rows))
    batch = cache(lambda step: _batch(load, prompts(step), shape.context_turns, False))
    shapes = {"ours, defaults": load.plan("seq2seq")[0], "ours, equal": shape}
    policies = {name: load.policy(each, load.prior(decoding)) for name, each in shapes.items()}
    lengths: dict[str, list[int]] = {}

    def ours(name: str, step: int) -> float:
        with torch.no_grad(), mixed_precision(load.device, load.precision):
            # `generate` would search a second time, since no beam ends, and Joey NMT does not.
            state = policies[name].start(prompts(step).context)
            found = search_once(policies[name], state, rows, BEAM, steps, 1, repeats=True)[0]
            lengths[name] = (found[:, 0] != PAD).sum(1).tolist()
        return rows

    def theirs(precision: str, step: int) -> float:
        cast = {"device_type": load.device.type, "dtype": torch.bfloat16, "enabled": precision != "float32"}
        # The outer block keeps the rounded weights, which Joey's own blocks would make again at each step.
        with torch.no_grad(), torch.autocast(**cast):
            found = search(model, batch(step), steps, BEAM, -1, min_output_length=steps, autocast=cast)[0]
        lengths["Joey NMT"] = (found != model.pad_index).sum(1).tolist()
        return rows

    sides: dict[str, Side] = {name: partial(ours, name) for name in policies}
    sides["Joey NMT"] = {kind: partial(theirs, kind) for kind in precisions(load)}
    timings = load.clock.race(sides, batch)
    load.report.timings(f"Beam {BEAM} for {rows} contexts", "replies", timings)
    load.lengths(lengths)
    _ratios(load, f"Seq2Seq beam {BEAM}", timings, 2)
