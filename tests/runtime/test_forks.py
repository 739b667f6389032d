"""Gymnasium's async vector environments fork, after the parent has used PyTorch's threads."""

import os
import signal
import subprocess
import sys

import pytest

PROGRAM = """
import sys
import gymnasium, torch
import rejoinder

torch.set_num_threads(max(2, torch.get_num_threads()))
threads = torch.get_num_threads()
settings = rejoinder.PretrainSettings(steps=2, max_tokens=8)
rejoinder.pretrain("starter", sys.argv[1], settings, device="cpu")
for name in ("rejoinder/Token-v0", "rejoinder/Dialogue-v0"):
    seen = []
    for mode in ("async", "sync"):
        envs = gymnasium.make_vec(name, 2, mode, model=sys.argv[1])
        envs.reset(seed=0)
        envs.action_space.seed(0)
        seen.append([envs.step(envs.action_space.sample())[1].tolist() for _ in range(10)])
        envs.close()
    assert seen[0] == seen[1], seen
assert torch.get_num_threads() == threads
"""


@pytest.mark.usefixtures("cpu_only")
def test_async_environments_run_after_training_on_several_threads(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "model"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            errors = process.communicate(timeout=180)[1]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # the hung workers too
            raise
    assert process.returncode == 0, errors
