import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import rejoinder
from rejoinder.cli.main import main
from rejoinder.runtime.terminal import log
from rejoinder.settings import helper_models

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")
# Test workers and subprocesses share the cores, so their idle threads must sleep rather than spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
torch.cuda.is_available() and torch.cuda.init()  # before `cpu_only` can hide the GPU for good

SMALL = {
    "width": 32,
    "embedding": 32,
    "label_embedding": 8,
    "steps": 80,
    "batch_tokens": 400,
    "max_tokens": 16,
}


@pytest.fixture(scope="session", autouse=True)
def small_world(tmp_path_factory):
    """A private cache, and helper models that train in a moment."""
    brief = {"width": 32, "embedding": 32, "steps": 40, "batch_tokens": 400}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REJOINDER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setitem(helper_models._READERS, "tiny", helper_models._READERS["tiny"] | brief)
        patch.setitem(helper_models._BACKWARD, "tiny", helper_models._BACKWARD["tiny"] | brief)
        yield


def _pretrained(factory, policy):
    out = factory.mktemp("models") / policy
    return rejoinder.pretrain("starter", out, rejoinder.PretrainSettings(policy, **SMALL)).directory


@pytest.fixture(scope="session")
def ncm(tmp_path_factory):
    return _pretrained(tmp_path_factory, "ncm")


@pytest.fixture(scope="session")
def hred(tmp_path_factory):
    return _pretrained(tmp_path_factory, "hred")


@pytest.fixture(scope="session")
def seq2seq(tmp_path_factory):
    return _pretrained(tmp_path_factory, "seq2seq")


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    changes = {f"pretrained.{key}": value for key, value in SMALL.items()}
    changes |= {"tuned.steps": 10, "tuned.prompts": 8, "evaluate.pairs": 200, "evaluate.runs": 2}
    changes["tuned.discriminator_steps"] = 1  # so that every kind of curve is logged
    rejoinder.run("controllable", "starter", out, changes=changes)
    return out


@pytest.fixture
def cpu_only(monkeypatch):
    """Hides any GPU, from this process and its children. Only a CPU repeats a run bit for bit."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def cli(monkeypatch):
    """The command line, in this process."""

    def call(*arguments, stdin=""):
        words, out, err, status = list(map(str, arguments)), io.StringIO(), io.StringIO(), 0
        monkeypatch.setattr(sys, "argv", ["rejoinder", *words])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        before = log.handlers, log.propagate, log.level
        with redirect_stdout(out), redirect_stderr(err):
            try:
                main()
            except SystemExit as stop:
                status = stop.code or 0
            finally:
                log.handlers, log.propagate = before[:2]
                log.setLevel(before[2])
        return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())

    return call


@pytest.fixture(scope="session")
def real_corpora():
    folder = os.environ.get("REJOINDER_TEST_DATA")
    if not folder:
        pytest.skip("REJOINDER_TEST_DATA is not set")
    return Path(folder)
