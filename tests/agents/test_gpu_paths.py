"""What a GPU does differently, against the CPU. Without one, CPU tensors pose as a GPU's, which covers
everything but the Triton scan and the recording of CUDA graphs."""

import copy
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from toys import POLICIES, toy_context, toy_policy

from rejoinder.agents import decoding as decoders
from rejoinder.agents.packing import Packing
from rejoinder.agents.recurrent import sru
from rejoinder.agents.recurrent.cells import stack
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.decoding import GREEDY, SAMPLE, Decoding

GPU = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
needs_gpu = pytest.mark.skipif(GPU.type != "cuda", reason="needs a GPU")


@pytest.fixture(autouse=True)
def whole_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def on_gpu():
    return nullcontext() if GPU.type == "cuda" else mock.patch.object(torch.Tensor, "is_cpu", False)


@pytest.mark.parametrize(
    ("kind", "cell"), [*((kind, "sru") for kind in POLICIES), ("ncm", "gru"), ("hred", "lstm")]
)
@pytest.mark.parametrize(
    "decoding",
    [
        GREEDY,
        SAMPLE,
        Decoding("beam"),
        Decoding(temperature=0.6, shortlist=4),
        Decoding(top_k=3),
        Decoding(top_p=0.8),
    ],
)
def test_replies_scores_and_gradients_are_the_cpus(kind, cell, decoding, monkeypatch):
    monkeypatch.setattr("rejoinder.agents.stepping.IDLE_ROWS", 8)
    policy, results = toy_policy(kind, cell, max_tokens=21), []
    for network, place in ((policy, nullcontext()), (copy.deepcopy(policy).to(GPU), on_gpu())):
        with place:
            context = toy_context(policy).repeat(6).to(network.device)
            replies = decoders.generate(network, context, decoding, np.random.default_rng(0))
            scores = network.log_probs(context, replies, decoding)
            grads = torch.autograd.grad(scores.mean(), list(network.parameters()), materialize_grads=True)
        results.append([tensor.cpu() for tensor in (replies.tokens, replies.lengths, scores, *grads)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("width", [7, 300])
def test_the_triton_scan_equals_the_plain_loop(width, precision, tolerance):
    torch.manual_seed(0)
    cell, packing = stack("sru", width, 2).to(GPU), Packing(torch.tensor([3, 1, 40, 3, 4], device=GPU))
    given, results = [torch.randn(*shape, width, device=GPU) for shape in ((51,), (5, 2), (51,))], []
    for dtype, products in ((torch.float32, precision), (torch.float64, "float32")):
        network, (inputs, state, probe) = (
            copy.deepcopy(cell).to(dtype),
            (t.to(dtype).requires_grad_() for t in given),
        )
        with mixed_precision(GPU, products):
            outputs = network(inputs, packing, state)
        results.append(
            [outputs, *torch.autograd.grad(outputs, [inputs, state, *network.parameters()], probe)]
        )
    for found, exact in zip(*results, strict=True):
        assert (found - exact).norm() < tolerance * exact.norm()


@needs_gpu
@pytest.mark.parametrize("cell", ["sru", "gru", "lstm"])
def test_graphs_in_bfloat16_write_what_single_steps_do(cell):
    policy = toy_policy("seq2seq", cell, max_tokens=21).to(GPU)
    context, found = toy_context(policy).to(GPU), []
    for policy.replayable in (True, True, False):
        with mixed_precision(GPU, "bfloat16"):
            found.append(decoders.generate(policy, context, SAMPLE, np.random.default_rng(0)).ids())
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(("compiler", "header"), [(True, True), (False, True), (True, False)])
def test_triton_is_used_only_where_it_can_build_its_launcher(monkeypatch, tmp_path, compiler, header):
    monkeypatch.setattr(sru, "find_spec", lambda name: name)
    monkeypatch.setattr(sru.sysconfig, "get_path", lambda _: tmp_path)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / ("gcc" if compiler else "ls")).touch(0o755)
    (tmp_path / ("Python.h" if header else "other.h")).touch()
    assert sru._has_triton.__wrapped__() == (compiler and header)
