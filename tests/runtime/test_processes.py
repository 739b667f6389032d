"""Real processes: killed at random moments, and several at once under torchrun."""

import json
import math
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import cycle
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rejoinder

DRIVER, FORKER = Path(__file__).with_name("driver.py"), Path(__file__).with_name("forker.py")
KILLS = int(os.environ.get("REJOINDER_TEST_KILLS", 8))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
PRETRAIN = "pretrain --width 16 --embedding 16 --batch-tokens 300 --max-tokens 8 --precision float32"
PLAIN = "--prompts 5 --supervised-tokens 200 --precision float32 --on-collapse continue"
TRAIN = f"{PLAIN} --discriminator-batch 7"
RECIPE = """
pretrained = { width = 16, embedding = 16, batch_tokens = 200, max_tokens = 6, steps = 6 }
tuned = { from = "pretrained", reward = "discriminator", prompts = 4, steps = 6, on_collapse = "continue" }
evaluate = { measure = "perplexity" }
"""

pytestmark = pytest.mark.usefixtures("cpu_only")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def start(launcher, command):
    words = [*map(str, launcher), DRIVER, *command.split()]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    out, err = process.communicate(timeout=240)
    assert process.returncode == 0, err
    return out.splitlines()


def ranks_on(*options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        return [*TORCHRUN, "--master-port", free.getsockname()[1], *options]


def digests(lines):
    return [[line.split()[2] for line in lines if line.startswith(f"rank {rank} ")] for rank in (0, 1)]


def files(path):
    return rejoinder.load_model(path).card.files


def dialogue(number):
    texts = [
        f"is it {number} ?",
        f"it is {number % 7} or {number % 11} .",
        f"why {number % 5} ?",
        f"see {number} .",
    ]
    return {"turns": [{"text": text, "act": "question" if "?" in text else "inform"} for text in texts]}


@pytest.fixture
def forked(tmp_path):
    """Runs a command, and calls `at(moment, kill)` whenever it pauses. Returns its status and messages."""
    log = tmp_path / "log"
    with (
        log.open("a") as errors,
        subprocess.Popen(
            [sys.executable, FORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as forker,
    ):

        def run(command, at=lambda moment, kill: None):
            log.write_text("")
            print(command, file=forker.stdin, flush=True)
            while (words := forker.stdout.readline().split()) and words[0] != "started":
                pass  # the last words of a killed sweep's trial
            assert words, log.read_text()

            def kill(pid=int(words[1])):
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)

            while (words := forker.stdout.readline().split())[0] != "ended":
                at(words[0], kill)
                print(file=forker.stdin, flush=True)
            return int(words[1]), log.read_text()

        yield run


class Killer:
    """Lets `moments` pass. Then kills in the next save, or at the next moment, or up to 30 ms after it."""

    def __init__(self, moments, when, chance):
        self.left, self.when, self.delay, self.timer = moments, when, chance.uniform(0, 0.03), None

    def __call__(self, moment, kill):
        self.left -= 1
        if self.left > 0 or self.timer or (self.when == "save" and moment != "save"):
            return
        self.timer = threading.Timer(self.delay if self.when == "later" else 0, kill)
        self.timer.start()
        if self.when != "later":
            self.timer.join()


def outcome(out):
    """Every model's and helper's weights, the steps of every curve, and whatever was left lying about."""
    weights = {
        path.relative_to(out): sha256(path.read_bytes()).digest() for path in out.rglob("*.safetensors")
    }
    steps = {}
    for folder in {path.parent for path in out.rglob("events.out.*")}:
        events = EventAccumulator(str(folder)).Reload()
        for tag in events.Tags()["scalars"]:
            steps[folder.relative_to(out), tag] = [event.step for event in events.Scalars(tag)]
    return weights, steps, [*out.rglob("*.partial"), *out.rglob("job.json")]


def test_sigkill_at_random_moments_leaves_the_uninterrupted_weights(forked, tmp_path):
    corpus, recipe, model = tmp_path / "corpus.jsonl", tmp_path / "recipe.toml", tmp_path / "pretrain-whole"
    corpus.write_text("".join(json.dumps(dialogue(number)) + "\n" for number in range(100)))
    recipe.write_text(RECIPE)
    tuning = f"{model} {TRAIN} --reward discriminator"
    commands = {
        "pretrain": f"{PRETRAIN} --corpus {corpus} --steps 12",
        "train": f"train {tuning} --reward reuse --algorithm ppo --env dialogue --kl-target 1 --steps 12",
        "run": f"run {recipe} --corpus {corpus}",
        "sweep": f"sweep {tuning} --reward length=0,1 --steps 4 --jobs 1 --rank-by perplexity",
    }
    # A command leaves its helpers in the model, and the next should have to train them too.
    forget_helpers = partial(shutil.rmtree, model / "helpers", ignore_errors=True)
    chance, whens = random.Random(KILLS), cycle(["save", "later", "change"])
    when = next(whens)
    for index, (name, command) in enumerate(commands.items()):
        whole, moments = tmp_path / f"{name}-whole", []
        forget_helpers()
        status, log = forked(f"{command} --out {whole}", lambda moment, _, seen=moments: seen.append(moment))
        assert status == 0, log
        expected, wanted = outcome(whole), len(range(index, KILLS, len(commands)))
        assert expected[0] and expected[1] and not expected[2]
        kills = saves = mid_save = 0
        while kills < wanted:
            forget_helpers()
            out, status = Path(tempfile.mkdtemp(prefix=name, dir=tmp_path)), -signal.SIGKILL
            while status == -signal.SIGKILL:
                wait = chance.randint(1, len(moments) * 2 // 3) if kills < wanted else math.inf
                before, killer = set(tmp_path.rglob("*.partial")), Killer(wait, when, chance)
                status, log = forked(f"{command} --out {out}", killer)
                if killer.timer:
                    killer.timer.join()
                if status == -signal.SIGKILL:
                    mid_save += bool(set(tmp_path.rglob("*.partial")) - before)
                    kills, saves, when = kills + 1, saves + (when == "save"), next(whens)
            # A kill can also come just after the work is done.
            assert status == 0 or "already holds a result." in log, log
            assert outcome(out) == expected
        print(f"{name}: {kills} kills, {mid_save} of them in the middle of a save")
        assert mid_save >= saves


def test_two_ranks_give_the_update_and_the_dialogues_of_one(tmp_path):
    def jobs(out):
        train, task = f"train {tmp_path}/one/first {PLAIN}", Path(__file__).parents[1] / "toy_tasks.py"
        return " then ".join(
            [
                f"{PRETRAIN} --width 64 --dropout 0 --steps 1 --out {out}/first",  # wide enough for Muon
                f"{train} --reward length --algorithm reinforce --steps 1 --out {out}/token",
                f"{train} --reward discriminator --discriminator-batch 7 --reward reuse --steps 2"
                f" --out {out}/rival",
                f"{PRETRAIN} --policy hred --steps 1 --dropout 0 --out {out}/plain",
                f"train {tmp_path}/one/plain {PLAIN} --task {task}:Rivals --reward length --steps 1"
                f" --out {out}/task",
                f"{train} --reward length --micro-batches 2 --steps 2 --out {out}/parts",
                f"simulate {tmp_path}/one/first --dialogues 600 --turns 2 --out {out}/dialogues.jsonl",
            ]
        )

    finish(start([sys.executable], jobs(tmp_path / "one")))
    first, second = digests(finish(start(ranks_on("--nproc-per-node", 2), jobs(tmp_path / "two"))))
    assert len(first) == 9
    assert first == second

    def weights(path):
        return torch.nn.utils.parameters_to_vector(rejoinder.load_model(tmp_path / path).policy.parameters())

    assert (weights("one/first") - weights("two/first")).abs().mean() < 1e-5
    for name, before in (("token", "first"), ("rival", "first"), ("task", "plain"), ("parts", "first")):
        update = weights(f"one/{name}") - weights(f"one/{before}")
        assert (weights(f"one/{name}") - weights(f"two/{name}")).abs().mean() < 0.01 * update.abs().mean()
    one, two = ((tmp_path / out / "dialogues.jsonl").read_text().splitlines() for out in ("one", "two"))
    assert [json.loads(line)["id"] for line in two] == [str(number) for number in range(1, 601)]
    assert one == two


def test_two_ranks_stay_in_step_in_bfloat16(tmp_path):
    def job(out):
        brief = PRETRAIN.replace("float32", "bfloat16")
        return f"{brief} --width 64 --dropout 0 --steps 3 --out {tmp_path / out}"

    finish(start([sys.executable], f"{job('one')} then {job('start')} --learning-rate 1e-9"))
    first, second = digests(finish(start(ranks_on("--nproc-per-node", 2), job("two"))))
    assert len(first) == 3 and first == second
    before, one, two = (
        torch.nn.utils.parameters_to_vector(rejoinder.load_model(tmp_path / name).policy.parameters())
        for name in ("start", "one", "two")
    )
    assert (one - two).abs().mean() < 0.1 * (one - before).abs().mean()


def test_two_nodes_stay_in_step_through_adversarial_training(ncm, tmp_path):
    launcher = ranks_on("--nnodes", 2, "--nproc-per-node", 1)
    command = f"train {ncm} --env dialogue --algorithm ppo --reward implicit-discriminator {TRAIN}"
    command += f" --steps 4 --out {tmp_path}/m"
    nodes = [start([*launcher, "--node-rank", node], command) for node in (0, 1)]
    first, second = digests([line for node in nodes for line in finish(node)])
    assert len(first) == 4 * 3 + 2
    assert first == second


def test_when_one_rank_refuses_the_other_stops_without_a_traceback(hred, tmp_path, monkeypatch):
    (tmp_path / "taken").touch()
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ranks_on()[-1], "WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    processes = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        processes.append(start([sys.executable], f"simulate {hred} --out {tmp_path}/taken"))
    try:
        first, second = (process.communicate(timeout=120)[1] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert "already exists" in first
    assert "another process of this job has stopped" in second and "Traceback" not in second


def test_torchrun_resumes_after_a_worker_dies(tmp_path):
    command = f"{PRETRAIN} --steps 80 --out {tmp_path}"
    finish(start(ranks_on("--nproc-per-node", 2), f"{command}/whole"))
    process = start(ranks_on("--nproc-per-node", 2, "--max-restarts", 1), f"{command}/restarted")
    for _ in range(10):
        assert process.stdout.readline()
    psutil.Process(process.pid).children()[-1].kill()
    _, err = process.communicate(timeout=240)
    assert process.returncode == 0, err
    assert "Resuming" in err
    assert files(tmp_path / "restarted") == files(tmp_path / "whole")
