"""Tasks, servers, pretrained models and readers, each on a small job and a large one."""

import csv
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import gymnasium
import numpy as np

import rejoinder
from benchmarks.language_models import MODEL
from benchmarks.workload import Skipped, Workload
from rejoinder import PretrainSettings, SimulateSettings

LATENCY = 0.05
"""The seconds that the stand-in for a chat server takes over each answer."""
Dialogues = list[list[str]]


def _each(load: Workload, name: str, unit: str, counts: Iterable[int], work: Callable[[int], object]) -> None:
    for number, count in enumerate(counts):
        seconds = load.clock.seconds(partial(work, count), warm=not number)
        load.report.figure(f"{name}, {count:,} at once", 1e3 * seconds / count, f"ms {unit}")


def tasks(load: Workload) -> None:
    """Negotiation, by a Transformer of the recipe's shape that has briefly learnt the synthetic corpus."""
    settings = PretrainSettings(
        "transformer", width=128, layers=3, feedforward=384, steps=load.scaled(160), max_tokens=30
    )
    with TemporaryDirectory() as folder:
        model = rejoinder.pretrain("bargains", Path(folder, "model"), settings, device=load.device)

        def play(count: int, look_ahead: int = 0) -> None:
            options = SimulateSettings(count, task="negotiation", look_ahead=look_ahead)
            list(rejoinder.simulate(model, None, options, device=load.device))

        _each(load, "Negotiation", "a game", (1, load.scaled(2048)), play)
        _each(
            load, "Looking ahead over 6 replies", "a game", (1, load.scaled(32)), partial(play, look_ahead=6)
        )
        env = gymnasium.make(
            "rejoinder/Dialogue-v0", model=model, task="negotiation", partner=model, device=load.device
        )
        actions = model.vocabulary.encode(["I want 1 ball.", "<selection>"]).fit(30).tokens.numpy()

        def episode(_: int) -> None:
            env.reset()
            any(env.step(action)[2] for action in actions)

        _each(load, "Dialogue-v0 with a task", "a game", (1,), episode)


class _Answering(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(LATENCY)
        body = json.dumps({"choices": [{"message": {"role": "assistant", "content": "Go on."}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def servers(load: Workload) -> None:
    """An api: partner on loopback. With 8 requests at once, a reply costs at least LATENCY / 8."""
    if not find_spec("openai"):
        raise Skipped("needs the api extra")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Answering, False) as server, TemporaryDirectory() as folder:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        model = rejoinder.load_model(load.stored(Path(folder)), load.device)

        def talk(count: int) -> None:
            options = SimulateSettings(count, turns=2, early_stop=False)
            list(rejoinder.simulate(model, "api:stand-in", options, openers="Hello.", device=load.device))

        address = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1", "OPENAI_API_KEY": ""}
        with mock.patch.dict(os.environ, address | {"no_proxy": "127.0.0.1"}):
            _each(load, f"A server that takes {1e3 * LATENCY:g} ms", "a reply", (1, load.scaled(512)), talk)
        server.shutdown()


def pretrained(load: Workload) -> None:
    if load.quick or not find_spec("peft"):
        raise Skipped("needs the transformers extra, and downloads a model")
    model = rejoinder.load_model(f"hf:{MODEL}", load.device)

    def reply(options: dict[str, float], count: int) -> None:
        histories = [turns[-2:] for turns in load.prompts(count, 0).context.texts(load.data.vocabulary)]
        model.replies(histories, decoding=rejoinder.Decoding.of(options | {"max_tokens": 16}), seed=0)

    _each(load, "16 tokens from SmolLM2-135M", "a reply", (1, 128), partial(reply, {}))
    _each(load, "The same with top-p 0.9", "a reply", (128,), partial(reply, {"top_p": 0.9}))


def _lines(path: Path, records: Iterable[object]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def _messages(turns: list[str]) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]


def _pairs(path: Path, dialogues: Dialogues) -> None:
    with path.open("w", newline="", encoding="utf-8") as handle:
        csv.writer(handle).writerows(
            [("prompt", "response"), *(pair for turns in dialogues for pair in pairwise(turns))]
        )


def _parquet(path: Path, dialogues: Dialogues) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"messages": list(map(_messages, dialogues))}), path)


def _whatsapp(path: Path, dialogues: Dialogues) -> None:
    lines = (
        f"{1 + day % 28}/{1 + day // 28 % 12}/{2000 + day // 336}, "
        f"10:{min(place, 59):02} - {'AB'[place % 2]}: {text}\n"
        for day, turns in enumerate(dialogues, 12)
        for place, text in enumerate(turns)
    )
    path.write_text("".join(lines), encoding="utf-8")


def _negotiations(path: Path, dialogues: Dialogues) -> None:
    talks = (
        " <eos> ".join(f"{('YOU', 'THEM')[place % 2]}: {text}" for place, text in enumerate(turns))
        for turns in dialogues
    )
    rest = "<output> <disagree> </output> <partner_input> 1 4 4 1 1 2 </partner_input>"
    path.write_text(
        "".join(f"<input> 1 0 4 2 1 2 </input> <dialogue> {talk} </dialogue> {rest}\n" for talk in talks),
        encoding="utf-8",
    )


WRITERS: dict[str, Callable[[Path, Dialogues], None]] = {
    "dialogues.jsonl": lambda path, dialogues: _lines(path, ({"turns": turns} for turns in dialogues)),
    "messages.jsonl": lambda path, dialogues: _lines(
        path, ({"messages": _messages(turns)} for turns in dialogues)
    ),
    "preferences.jsonl": lambda path, dialogues: _lines(
        path,
        ({"prompt": _messages(turns[:-1]), "chosen": turns[-1], "rejected": "No."} for turns in dialogues),
    ),
    "pairs.csv": _pairs,
    "messages.parquet": _parquet,
    "whatsapp.txt": _whatsapp,
    "dealornodeal.txt": _negotiations,
}


def readers(load: Workload) -> None:
    """The corpus's own dialogues in other formats, read without a cache."""
    split = load.train.split
    dialogues = [split.texts(np.arange(*ends)) for ends in pairwise(split.dialogue_offsets[:10_001].tolist())]
    for name, write in WRITERS.items():
        for count in (
            (20, load.scaled(len(dialogues))) if find_spec("pyarrow") or "parquet" not in name else ()
        ):
            with TemporaryDirectory() as folder, mock.patch.dict(os.environ, REJOINDER_CACHE=folder):
                write(path := Path(folder, name), dialogues[:count])
                seconds = load.clock.now()
                rejoinder.load_corpus(path)
                load.report.figure(f"{name}, {count:,} dialogues", load.clock.now() - seconds, "s")
