"""The kernels' switch and Numba's cache, which only a new process shows."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rejoinder

pytestmark = pytest.mark.usefixtures("cpu_only")

JOBS = """
import json, sys
import rejoinder as r

out, common = sys.argv[1], {"precision": "float32", "steps": 3, "max_tokens": 8}
shape = {"width": 64, "embedding": 64, "dropout": 0, "batch_tokens": 200}
model = r.pretrain("starter", out + "/pretrained", r.PretrainSettings(**shape, **common))
tuning = r.TrainSettings(("length", "turn-repetition"), prompts=4, temperature=0.8, **common)
model = r.train(model, out + "/tuned", tuning)
few = r.SimulateSettings(dialogues=4, turns=3)
dialogues = [d for how in ("sample", "beam") for d in r.simulate(model, None, few, r.Decoding(how))]
compilers = sorted({"numba", "llvmlite", "triton"} & set(sys.modules))
print(json.dumps([[turn["text"] for d in dialogues for turn in d["turns"]], compilers]))
"""

TRAINING = """
import sys
import rejoinder as r

settings = r.PretrainSettings(width=70, steps=3, batch_tokens=200, max_tokens=4, precision="float32")
r.pretrain("starter", sys.argv[1], settings)
"""

GRADIENT = """
import torch
from rejoinder.agents.choices import pick

logits = torch.zeros(1, 2, requires_grad=True)
pick(logits, torch.tensor([0])).sum().backward()
print(2 * logits.grad[0, 0].item())
"""


def python(program, *arguments, **variables):
    command = [sys.executable, "-P", "-c", program, *arguments]
    environment = os.environ | {"REJOINDER_KERNELS": "1"} | {k: str(v) for k, v in variables.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A copy of the package, which new processes import. Returns its folder of kernels."""
    source, ignored = Path(rejoinder.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, tmp_path / "rejoinder", ignore=ignored)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    return tmp_path / "rejoinder/agents/kernels"


def test_with_the_switch_off_jobs_import_no_compiler_and_give_the_same_results(tmp_path):
    (plain, without), (fused, compilers) = (
        json.loads(python(JOBS, tmp_path / switch, REJOINDER_KERNELS=switch)) for switch in "01"
    )
    assert without == [] and "numba" in compilers
    assert plain == fused
    weights = (load_file(tmp_path / switch / "tuned/weights.safetensors") for switch in "01")
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


def test_a_run_that_compiles_and_one_that_loads_the_cache_give_identical_weights(tmp_path):
    cache = {"NUMBA_CACHE_DIR": tmp_path / "cache", "NUMBA_DEBUG_CACHE": 1}
    first, second = (python(TRAINING, tmp_path / name, **cache) for name in "ab")
    assert "data saved" in first and "data loaded" in second and "data saved" not in second
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in "ab"}) == 1


def test_a_change_to_a_helper_in_another_file_reaches_a_cached_kernel(installed):
    assert float(python(GRADIENT)) == pytest.approx(1)
    assert list(installed.glob("__pycache__/*.nbc"))
    helpers = installed / "scalars.py"
    helpers.write_text(
        helpers.read_text().replace("lambda array, value: value", "lambda array, value: -value")
    )
    assert float(python(GRADIENT)) == pytest.approx(-1)


def test_kernels_run_where_no_cache_can_be_written(installed, tmp_path):
    # Files where the folders would go, because permissions do not stop root.
    for path in (installed / "__pycache__", home := tmp_path / "home"):
        path.touch()
    assert float(python(GRADIENT, HOME=home, XDG_CACHE_HOME=home)) == pytest.approx(1)
