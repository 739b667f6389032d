"""The fused CPU loops, against the plain formulas that float64 takes."""

import copy

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from toys import POLICIES, toy_context, toy_policy

from rejoinder.agents import choices, kernels, products
from rejoinder.agents.kernels import launch, scalars
from rejoinder.agents.packing import Packing
from rejoinder.agents.products import linear
from rejoinder.agents.recurrent.cells import stack
from rejoinder.agents.recurrent.embedding import Embedding
from rejoinder.agents.recurrent.layers import Dropout, Norm
from rejoinder.corpora.utterances import UNKNOWN
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.decoding import Decoding

CPU = torch.device("cpu")


@pytest.fixture(params=[1, 3], ids=["one-thread", "three-threads"])
def threads(request, monkeypatch):
    monkeypatch.setattr(kernels, "VALUES_PER_THREAD", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_near(found, exact, precision):
    for one, other in zip(found, exact, strict=True):
        assert (one - other).norm() <= {"float32": 2e-5, "bfloat16": 4e-2}[precision] * other.norm()


def with_gradients(outputs, leaves):
    probe = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))
    return [outputs, *torch.autograd.grad(outputs, leaves, probe.to(outputs.dtype))]


def test_exp_is_accurate_and_keeps_infinity_and_nan():
    points, exp = np.linspace(-60, 60, 4001, dtype=np.float32), numba.njit(lambda x: scalars.exp(x))
    np.testing.assert_allclose([exp(x) for x in points], np.exp(points.astype(float)), rtol=1e-6)
    assert exp(np.float32(-np.inf)) == 0
    assert np.isnan(exp(np.float32(np.nan)))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["sru", "gru", "lstm"])
def test_a_stack_equals_its_plain_form(kind, precision, threads):
    torch.manual_seed(0)
    cell, packing = stack(kind, 70, 2), Packing(torch.tensor([3, 1, 9, 3, 4] * 6))
    with torch.no_grad():
        for weight in cell.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    given, results = (torch.randn(120, 70), torch.randn(30, cell.vectors, 70)), []
    for dtype, arithmetic in ((torch.float32, precision), (torch.float64, "float32")):
        network = copy.deepcopy(cell).to(dtype)
        inputs, state = (each.to(dtype).requires_grad_() for each in given)
        with mixed_precision(CPU, arithmetic):
            outputs = network(inputs, packing, state)
            with torch.no_grad():
                untracked = [network(inputs, packing, state), *network.step(inputs[:30], state)]
        results.append(with_gradients(outputs, [inputs, state, *network.parameters()]) + untracked)
    assert_near(*results, precision)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize("decoding", [None, Decoding(temperature=0.7, shortlist=7)])
def test_a_whole_policy_equals_its_plain_form(kind, precision, decoding):
    errors = torch.tensor(
        [policy_errors(toy_policy(kind, seed=s, spread=0.1), precision, decoding) for s in range(5)]
    )
    # Rounding can flip a ReLU, or the token that wins the max-pooling, and so send a gradient elsewhere.
    assert errors.max() <= 6e-5 if precision == "float32" else errors.median(0).values.max() <= 4e-2


def policy_errors(policy, precision, decoding):
    results = []
    replies = policy.vocabulary.encode(["gold", "red blue pink", "teal green", "grey gold red red", "blue"])
    for network, arithmetic in ((policy, precision), (copy.deepcopy(policy).double(), "float32")):
        with mixed_precision(CPU, arithmetic):
            scores = network.log_probs(toy_context(network), replies, decoding)
        grads = torch.autograd.grad(scores.sum(), list(network.parameters()), materialize_grads=True)
        results.append([scores, torch.cat([grad.flatten() for grad in grads])])
    return [((one - other).norm() / other.norm()).item() for one, other in zip(*results, strict=True)]


def test_the_backward_pass_repeats_the_dropout_of_the_forward_pass(threads):
    norm, inputs = Norm(70, 0.3), torch.randn(9, 70, requires_grad=True)
    onto, leaves = torch.randn(9, 70, requires_grad=True), [inputs, *norm.parameters()]
    outputs = norm(inputs)
    plain = F.layer_norm(inputs, (70,), norm.weight, norm.bias) * (outputs != 0) / 0.7
    assert_near(with_gradients(outputs, leaves), with_gradients(plain, leaves), "float32")
    outputs = Dropout(0.3)(inputs, onto)
    plain = onto + inputs * (outputs != onto) / 0.7
    assert 0.2 < (outputs == onto).float().mean() < 0.4
    assert_near(with_gradients(outputs, [inputs, onto]), with_gradients(plain, [inputs, onto]), "float32")


@pytest.mark.parametrize("layer", [Dropout(0.25), Norm(1000, 0.25)], ids=["alone", "in-norm"])
def test_dropout_is_fair_to_every_row_and_column_and_never_repeats(layer):
    torch.manual_seed(0)
    inputs = torch.tensor([1.0, -1]).repeat(900, 500)
    first, second = (layer.train()(inputs).detach() * inputs for _ in range(2))
    for axis in (0, 1):
        assert ((first == 0).float().mean(axis) - 0.25).abs().max() < 0.07
    assert first.mean() == pytest.approx(1, abs=0.003)
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(one.flatten(), other.flatten())[0, 1]) < 0.005
    assert torch.allclose(layer.eval()(inputs), inputs)


@pytest.mark.parametrize("rows", [47, 48, 131])
@pytest.mark.parametrize("biased", [False, True])
def test_float32_products_and_their_gradients_equal_pytorchs(rows, biased):
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randn(size, requires_grad=True) for size in ((rows, 66), (70, 33), (70,)))
    given, leaves = (inputs[:, ::2], weight, bias if biased else None), [inputs, weight, bias][: 2 + biased]
    assert_near(with_gradients(linear(*given), leaves), with_gradients(F.linear(*given), leaves), "float32")


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(0, 3, 2), (1, 1, 1), (9, 33, 70), (7, 64, 700), (777, 130, 301), (400, 9, 4)],
)
def test_products_of_whole_numbers_are_exact(rows, inputs, outputs, given, library, threads, monkeypatch):
    if library:
        monkeypatch.setattr(products, "_most_rows", lambda: -1)
    torch.manual_seed(0)
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    # Sums of these stay under 256, which bfloat16 holds exactly.
    *leaves, probe = (torch.randint(-1, 2, shape).float().requires_grad_() for shape in shapes)
    with mixed_precision(CPU, "bfloat16"):
        ours = linear(leaves[0].to(given), *leaves[1:], exact=given is torch.float32)
    theirs = F.linear(*leaves)
    assert ours.dtype is given and torch.equal(ours.float(), theirs)
    found, exact = (torch.autograd.grad(each.float(), leaves, probe) for each in (ours, theirs))
    assert all(map(torch.equal, found, exact))


@torch.no_grad()
def test_a_row_that_is_not_finite_spoils_no_other(threads):
    inputs, weight = torch.randn(500, 33), torch.randn(70, 33)
    inputs[7, 32], inputs[300, 0] = torch.nan, torch.inf
    with mixed_precision(CPU, "bfloat16"):
        spoilt = ~linear(inputs, weight).isfinite()
    assert spoilt.any(1).nonzero()[:, 0].tolist() == [7, 300] and spoilt[[7, 300]].all()


def test_a_decoding_step_looks_up_the_vectors_that_training_does():
    embedding, tokens = Embedding(30, 16, (5, 9, 20)), torch.arange(33).flip(0)
    expected = embedding(tokens)
    with torch.inference_mode(), mixed_precision(CPU, "bfloat16"):
        for _ in range(2):  # the second call reads a table of every word
            torch.testing.assert_close(embedding(tokens), expected)


@pytest.mark.parametrize("flipped", [(False, False), (False, True), (True, False)])
def test_batched_products_of_whole_numbers_are_exact(flipped):
    left, right = (torch.randint(-1, 2, (1, 70, 70)).bfloat16() for _ in flipped)
    left, right = (each.mT if flip else each for each, flip in zip((left, right), flipped, strict=True))
    assert torch.equal(products.batched(left, right).float(), left.float() @ right.float())


@pytest.mark.parametrize("listed", [1, 40, 500])
def test_tempering_equals_its_plain_form(listed, threads):
    logits = torch.randn(9, 70) * 3
    leaves = logits.clone().requires_grad_(), logits.double().requires_grad_()
    found = choices.tempering(leaves[0], listed, 0.4)
    exact = 0.4 * (leaves[1][:, :listed] / 0.4).logsumexp(1) - leaves[1].logsumexp(1)
    assert_near(with_gradients(found, leaves[:1]), with_gradients(exact, leaves[1:]), "float32")


@pytest.mark.parametrize("shape", [(4, 7), (4, 9)])
def test_inputs_of_the_wrong_shape_are_refused(shape):
    with mixed_precision(CPU, "bfloat16"), pytest.raises((ValueError, RuntimeError), match="multipl"):
        linear(torch.ones(shape), torch.ones(3, 8))


@pytest.mark.parametrize("column", [-1, 7, 2**40])
def test_an_id_outside_the_logits_is_refused(column, kernels_on_and_off):
    with pytest.raises((IndexError, RuntimeError), match=r"id from 0 to 6|out of bounds"):
        choices.pick(torch.randn(2, 7), torch.tensor([0, column]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_negative_id_has_no_vector_and_a_large_one_is_the_unknown_word(mode):
    embedding = Embedding(30, 16, (5, 9, 20))
    with mode():
        assert torch.equal(embedding(torch.tensor([2**40])), embedding(torch.tensor([UNKNOWN])))
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|DATA bounds|bounds)"):
            embedding(torch.tensor([3, -1]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("kind", ["sru", "gru", "lstm"])
def test_a_state_or_a_packing_that_does_not_fit_is_refused(kind, mode):
    cell, packing = stack(kind, 8, 1), Packing(torch.tensor([2, 3]))
    for call in (
        lambda: cell.step(torch.ones(4, 8), torch.ones(3, cell.vectors, 8)),
        lambda: cell.step(torch.ones(4, 8), torch.ones(4, cell.vectors, 7)),
        lambda: cell(torch.ones(4, 8), packing),
        lambda: cell(torch.ones(6, 8), packing),
    ):
        with mode(), pytest.raises((ValueError, RuntimeError), match=r"fit|match"):
            call()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_norm_takes_bfloat16(weights, precision, kernels_on_and_off):
    norm, inputs = Norm(70).to(weights), (torch.randn(9, 70) * 3 + 1).bfloat16().requires_grad_()
    with mixed_precision(CPU, precision):
        found = norm(inputs).float()
    exact = inputs.double()
    exact = (exact - exact.mean(1, keepdim=True)) / exact.std(1, correction=0, keepdim=True)
    assert_near(with_gradients(found, [inputs]), with_gradients(exact, [inputs]), "bfloat16")


@pytest.mark.parametrize("kind", ["sru", "gru", "lstm"])
@torch.no_grad()
def test_cells_take_bfloat16(kind, kernels_on_and_off):
    cell, packing = stack(kind, 8, 2), Packing(torch.tensor([2, 1]))
    inputs, state = torch.randn(3, 8).bfloat16(), torch.randn(2, cell.vectors, 8).bfloat16()
    found, exact = (
        [cell(x, packing, s), *cell.step(x[:2], s)]
        for x, s in ((inputs, state), (inputs.float(), state.float()))
    )
    assert all(map(torch.equal, found, exact))


@pytest.mark.parametrize("count", [3, 30])
def test_the_likeliest_are_ranked_and_padded(count, kernels_on_and_off):
    logits = torch.tensor([[0.0, 2, -torch.inf, 1, -1]])
    values, columns = choices.likeliest(logits, count)
    expected = [*logits[0, [1, 3, 0, 4]].sub(logits.logsumexp(1)).tolist(), *[-torch.inf] * 26]
    assert values[0].tolist() == pytest.approx(expected[:count])
    assert columns[0, :3].tolist() == [1, 3, 0] and columns.max() < 5


def test_the_first_of_equally_likely_words_wins():
    assert choices.likeliest(torch.ones(1, 600).bfloat16(), 4)[1].tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("entries", [3, 64, 515])
def test_choices_equal_their_plain_forms(dtype, entries, threads):
    torch.manual_seed(0)
    logits = (torch.randn(40, entries) * 4 - 50).index_fill(1, torch.tensor([0]), -torch.inf).to(dtype)
    exact, noise = logits.double().requires_grad_(), torch.rand(40)
    columns = choices.draw(logits.requires_grad_(), noise, 0.8)
    assert torch.equal(columns, choices.draw(exact, noise, 0.8))
    found, plain = (with_gradients(choices.pick(each, columns, 0.8), [each]) for each in (logits, exact))
    assert_near(found, plain, str(dtype).removeprefix("torch."))
    (values, places), (expected, _) = choices.likeliest(logits, 5), choices.likeliest(exact, 5)
    torch.testing.assert_close(values, expected.float())
    torch.testing.assert_close(exact.log_softmax(1).gather(1, places).float(), values)


@launch.kernel
def allocate(part, parts, sizes):
    sizes[part] = len(np.empty(sizes[part])) + 1


def test_every_part_runs_once_and_a_failure_in_one_is_raised():
    sizes = np.array([1, 2, 3])
    allocate(3, sizes)
    assert sizes.tolist() == [2, 3, 4]
    with pytest.raises(MemoryError):
        allocate(2, np.array([1, 2**59]))
