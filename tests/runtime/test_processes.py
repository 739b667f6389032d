"""Real processes: killed at random moments, and several at once under torchrun."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import rejoinder

DRIVER = Path(__file__).with_name("driver.py")
KILLS = int(os.environ.get("REJOINDER_TEST_KILLS", 2))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
PRETRAIN = "pretrain --width 16 --embedding 16 --batch-tokens 300 --max-tokens 8 --precision float32"
TRAIN = (
    "--prompts 5 --discriminator-batch 7 --supervised-tokens 200 --precision float32 --on-collapse continue"
)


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


def test_sigkill_at_random_moments_leaves_the_uninterrupted_weights(ncm, tmp_path):
    command = (
        f"train {ncm} --reward discriminator --reward reuse {TRAIN} --steps {4 * KILLS + 24} --out {tmp_path}"
    )
    finish(start([sys.executable], f"{command}/whole"))
    chance, mid_save = random.Random(0), 0
    for kill in range(KILLS):
        process = start([sys.executable], f"{command}/killed")
        for _ in range(chance.randint(2, 3)):
            assert process.stdout.readline()
        deadline = time.monotonic() + (5 if kill % 2 else chance.random() * 0.03)
        partial = tmp_path / "killed" / f".checkpoint.safetensors.{process.pid}.partial"
        while time.monotonic() < deadline and not (kill % 2 and partial.exists()):
            pass
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        mid_save += partial.exists()
    print(f"{mid_save} of {KILLS} kills came in the middle of a save")
    finish(start([sys.executable], f"{command}/killed"))
    assert files(tmp_path / "killed") == files(tmp_path / "whole")
    assert not list((tmp_path / "killed").glob(".*.partial"))


def test_two_ranks_give_the_update_and_the_dialogues_of_one(tmp_path):
    def jobs(out):
        train = f"train {tmp_path}/one/first {TRAIN}"
        return " then ".join(
            [
                f"{PRETRAIN} --dropout 0 --steps 1 --out {out}/first",
                f"{train} --reward length --algorithm reinforce --steps 1 --out {out}/token",
                f"{train} --reward discriminator --reward reuse --steps 2 --out {out}/rival",
                f"simulate {tmp_path}/one/first --dialogues 600 --turns 2 --out {out}/dialogues.jsonl",
            ]
        )

    finish(start([sys.executable], jobs(tmp_path / "one")))
    first, second = digests(finish(start(ranks_on("--nproc-per-node", 2), jobs(tmp_path / "two"))))
    assert len(first) == 5
    assert first == second

    def weights(path):
        return torch.nn.utils.parameters_to_vector(rejoinder.load_model(tmp_path / path).policy.parameters())

    assert (weights("one/first") - weights("two/first")).abs().mean() < 1e-5
    for name in ("token", "rival"):
        update = weights(f"one/{name}") - weights("one/first")
        assert (weights(f"one/{name}") - weights(f"two/{name}")).abs().mean() < 0.01 * update.abs().mean()
    one, two = ((tmp_path / out / "dialogues.jsonl").read_text().splitlines() for out in ("one", "two"))
    assert [json.loads(line)["id"] for line in two] == [str(number) for number in range(1, 601)]
    assert one == two


def test_two_nodes_stay_in_step_through_adversarial_training(ncm, tmp_path):
    launcher = ranks_on("--nnodes", 2, "--nproc-per-node", 1)
    command = f"train {ncm} --env dialogue --algorithm ppo --reward implicit-discriminator {TRAIN}"
    command += f" --steps 4 --out {tmp_path}/m"
    nodes = [start([*launcher, "--node-rank", node], command) for node in (0, 1)]
    first, second = digests([line for node in nodes for line in finish(node)])
    assert len(first) == 4 * 3 + 2
    assert first == second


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
