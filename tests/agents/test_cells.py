import copy
import os
import sys

import pytest
import torch
from torch import nn
from toys import toy_policy

from rejoinder import Policy, State
from rejoinder.agents.packing import Packing
from rejoinder.agents.recurrent.cells import stack
from rejoinder.errors import RejoinderError
from rejoinder.runtime.devices import mixed_precision

LENGTHS = torch.tensor([3, 1, 6, 3, 4])
WIDTH = 7


def randomised(kind, dtype=torch.float64):
    torch.manual_seed(0)
    cell = stack(kind, WIDTH, 2).to(dtype)
    with torch.no_grad():
        for weight in cell.parameters():
            weight.normal_(0, 0.5)
    inputs = torch.randn(5, 6, WIDTH, dtype=dtype, requires_grad=True)
    return cell, inputs, torch.randn(5, cell.vectors, WIDTH, dtype=dtype, requires_grad=True)


def literal_sru(cell, inputs, state):
    """Kawano et al. 2019, eq. 11-15, one time step at a time."""
    for index, layer in enumerate(cell.layers):
        (w, w_f, w_r), (b_f, b_r) = layer.weight.chunk(3), layer.gate_bias.chunk(2)
        c, outputs = state[:, index], []
        for x in inputs.unbind(1):
            v = layer.norm(x)
            f, r = torch.sigmoid(v @ w_f.T + b_f), torch.sigmoid(v @ w_r.T + b_r)
            c = f * c + (1 - f) * (v @ w.T)
            outputs.append(r * torch.tanh(c) + (1 - r) * x)
        inputs = torch.stack(outputs, 1)
    return inputs


def test_the_scan_equals_the_equations_in_outputs_and_gradients():
    cell, inputs, state = randomised("sru")
    packing = Packing(LENGTHS)
    fast, slow = cell(packing.pack(inputs), packing, state), packing.pack(literal_sru(cell, inputs, state))
    torch.testing.assert_close(fast, slow)
    probe, leaves = torch.randn_like(fast), [inputs, state, *cell.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(fast, leaves, probe), torch.autograd.grad(slow, leaves, probe)
    )


@pytest.mark.parametrize("kind", ["sru", "gru", "lstm"])
def test_stepping_equals_the_packed_pass(kind):
    cell, inputs, state = randomised(kind)
    packing, outputs = Packing(LENGTHS), []
    whole = cell(packing.pack(inputs), packing, state)
    for column in inputs.unbind(1):
        output, state = cell.step(column, state)
        outputs.append(output)
    torch.testing.assert_close(whole, packing.pack(torch.stack(outputs, 1)))


def literal(cell, inputs, state):
    """[rows, time, width] in float64, by the equations or by PyTorch's own GRU and LSTM."""
    if hasattr(cell, "layers"):
        return literal_sru(cell, inputs, state)
    state = state.transpose(0, 1).contiguous()
    return cell.network(inputs.transpose(0, 1), state.chunk(2) if cell.vectors == 4 else state)[0].transpose(
        0, 1
    )


class SteppingPolicy(Policy):
    """As a user would write it: only `start` and `step`."""

    def __init__(self, kind):
        super().__init__(toy_policy().vocabulary)
        self.words, self.cells = nn.Embedding(len(self.vocabulary), 32), stack(kind, 32, 2)
        self.first = nn.Parameter(torch.randn(5, self.cells.vectors, 32))

    def start(self, context):
        return State(cells=self.first)

    def step(self, state, token):
        outputs, cells = self.cells.step(self.words(token), state["cells"])
        return outputs, State(cells=cells)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("auto", 3e-2), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("kind", ["sru", "gru", "lstm"])
def test_default_teacher_forcing_has_exact_gradients(kind, precision, tolerance, kernels_on_and_off):
    policy, packing = SteppingPolicy(kind), Packing(LENGTHS)
    tokens, exact = torch.randint(len(policy.vocabulary), (5, 6)), copy.deepcopy(policy).double()
    with mixed_precision(torch.device("cpu"), precision):
        found = policy.teacher_force(policy.start(None), packing.pack(tokens), packing)
    expected = packing.pack(literal(exact.cells, exact.words(tokens), exact.first))
    probe = torch.randn_like(found)
    ours = torch.autograd.grad(found, list(policy.parameters()), probe)
    theirs = torch.autograd.grad(expected, list(exact.parameters()), probe.double())
    for one, other in zip((found, *ours), (expected, *theirs), strict=True):
        assert (one - other).norm() < tolerance * other.norm()


def test_our_sru_equals_the_package_in_outputs_and_gradients():
    if not os.environ.get("REJOINDER_TEST_SRU"):
        pytest.skip("set REJOINDER_TEST_SRU=1 with the sru extra and a compiler")
    ours, inputs, state = randomised("sru", torch.float32)
    theirs = stack("sru-package", WIDTH, 2)

    def as_theirs(weight):
        # The package keeps each unit's three columns side by side.
        return weight.view(3, WIDTH, WIDTH).permute(2, 1, 0).reshape(WIDTH, -1)

    with torch.no_grad():
        for layer, cell in zip(ours.layers, theirs.network.rnn_lst, strict=True):
            cell.weight.copy_(as_theirs(layer.weight))
            cell.bias.copy_(layer.gate_bias)
            cell.layer_norm.load_state_dict(layer.norm.state_dict())
    packing = Packing(LENGTHS)
    mine, other = (cell(packing.pack(inputs), packing, state) for cell in (ours, theirs))
    close = {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(mine, other, **close)
    probe, layer, cell = torch.randn_like(mine), ours.layers[0], theirs.network.rnn_lst[0]
    *shared, weight = torch.autograd.grad(mine, [inputs, state, layer.gate_bias, layer.weight], probe)
    expected = torch.autograd.grad(other, [inputs, state, cell.bias, cell.weight], probe)
    torch.testing.assert_close((*shared, as_theirs(weight)), expected, **close)
    with torch.no_grad():
        torch.testing.assert_close(ours.step(inputs[:, 0], state), theirs.step(inputs[:, 0], state), **close)


def test_a_missing_sru_package_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "sru", None)
    with pytest.raises(RejoinderError, match=r"\.\[sru\].*--cell sru"):
        stack("sru-package", 8, 1)


def test_packing_pools_each_row_over_its_own_tokens():
    values, packing = torch.randn(5, 6, 3), Packing(LENGTHS)
    expected = torch.stack([row[:size].amax(0) for row, size in zip(values, LENGTHS, strict=True)])
    assert torch.equal(packing.maximum(packing.pack(values)), expected)
    for dtype in (torch.float32, torch.float64):
        leaf = values.to(dtype).detach().requires_grad_()
        (grad,) = torch.autograd.grad(packing.maximum(packing.pack(leaf)).sum(), leaf)
        assert torch.equal(grad, (values == expected[:, None]).to(dtype))
    tied = torch.ones(len(packing.row), 1, requires_grad=True)
    assert torch.autograd.grad(packing.maximum(tied).sum(), tied)[0].sum() == pytest.approx(len(LENGTHS))
    inside = (torch.arange(6) < LENGTHS[:, None])[:, :, None]
    assert torch.equal(packing.unpack(packing.pack(values), 6), values * inside)
