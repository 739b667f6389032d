"""What can be known of Apple's mps device without one: PyTorch's own table of the operators that it has, and
that it has no float64."""

import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchgen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rejoinder
from rejoinder.runtime.devices import choose_device

ON_THE_HOST = {"advantages.py", "devices.py", "ranks.py", "turn_repetition.py"}
"""These keep their float64 values on the CPU."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.in_float64 = set(), set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.operators.add(function.__name__.removesuffix(".default"))
        if any(getattr(each, "dtype", None) is torch.float64 for each in tree_leaves(result)):
            files = (Path(frame.filename) for frame in inspect.stack(0))
            self.in_float64.add(
                next(file.name for file in files if file.is_relative_to(Path(rejoinder.__file__).parent))
            )
        return result


def test_jobs_use_only_what_mps_has(tmp_path, cpu_only, monkeypatch):
    yaml = pytest.importorskip("yaml")
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    table = {
        entry["func"].partition("(")[0]: entry
        for entry in yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    }

    def has(name):
        entry = table.get(name, {})
        keys = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
        if "structured_delegate" in entry and "MPS" not in keys:
            return has(entry["structured_delegate"])
        return not keys or "MPS" in keys or any(key.startswith("Composite") for key in keys)

    monkeypatch.setattr("rejoinder.jobs.train.REFERENCES", 8)
    tuning = rejoinder.TrainSettings(
        ("turn-repetition", "reuse"),
        env="dialogue",
        algorithm="ppo",
        steps=1,
        prompts=2,
        on_collapse="continue",
    )
    with mock.patch.object(torch.Tensor, "is_cpu", False), Recorder() as seen:
        for kind in ("ncm", "transformer"):
            model = rejoinder.pretrain(
                "starter", tmp_path / kind, rejoinder.PretrainSettings(kind, width=64, steps=1, max_tokens=3)
            )
            rejoinder.train(model, tmp_path / f"{kind}-tuned", tuning)
            (
                model.reply("Hello.", decoding=rejoinder.Decoding(top_p=0.9)),
                model.reply("Hello.", decoding=rejoinder.Decoding("beam")),
            )
    assert len(seen.operators) > 100 and not has("_fused_adagrad_")
    assert [name for name in seen.operators if not has(name)] == [] and seen.in_float64 <= ON_THE_HOST


def test_mps_is_taken_where_it_is_and_refused_elsewhere(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("mps") == torch.device("mps", 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(rejoinder.RejoinderError, match="needs a Mac"):
        choose_device("mps")
