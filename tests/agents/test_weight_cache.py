"""Nothing that is kept inside a `mixed_precision` block outlives the weights that it came from."""

import copy

import pytest
import torch
from toys import toy_context, toy_policy

from rejoinder.agents.products import linear
from rejoinder.runtime.devices import cached_for_weights, mixed_precision

CPU = torch.device("cpu")


def in_place(weight):
    weight[..., 1] += 1


def through_data(weight):
    weight.data.add_(1)


def new_data(weight):
    weight.data = weight.data.index_fill(-1, torch.tensor([1]), 2)


def fused_step(weight):
    weight.grad = torch.zeros_like(weight).index_fill(-1, torch.tensor([1]), -1)
    torch.optim.Adam([weight], lr=1, fused=True).step()


# All but `through_data` change one value among many, which no sample of the values would show.
CHANGES = [in_place, through_data, new_data, fused_step]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("changed", ["weight", "bias"])
@pytest.mark.parametrize("product", [linear, torch.nn.functional.linear], ids=["ours", "autocast"])
def test_rounded_weights_never_outlive_a_change(product, changed, change):
    inputs, weight, bias = torch.ones(1, 64), *(torch.ones(s, requires_grad=True) for s in ((64, 64), 64))
    with torch.no_grad(), mixed_precision(CPU, "bfloat16"):
        assert (product(inputs, weight, bias) == 65).all()
        change(weight if changed == "weight" else bias)
        assert product(inputs, weight, bias)[0].tolist() == pytest.approx((weight.sum(1) + bias).tolist())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_policy_notices_a_change_to_any_one_of_its_weights(precision, mode):
    policy, other = toy_policy(), toy_policy(seed=1).state_dict()
    context, replies = toy_context(policy), policy.vocabulary.encode(["gold ? red", "blue", "teal", "?", "?"])
    with mode(), mixed_precision(CPU, precision):
        for name, weight in other.items():
            policy.log_probs(context, replies)
            policy.load_state_dict({name: weight}, strict=False)
            expected = copy.deepcopy(policy).log_probs(context, replies)
            # A copy made in inference mode can round differently. A stale weight is off by 0.1 or more.
            assert torch.allclose(policy.log_probs(context, replies), expected, atol=1e-4, rtol=0), name


@torch.no_grad()
def test_a_batch_that_is_changed_in_place_is_read_again():
    policy = toy_policy()
    context, replies = toy_context(policy), policy.vocabulary.encode(["gold ? red", "blue", "teal", "?", "?"])
    with mixed_precision(CPU, "float32"):
        for part, value in [
            (context.pool.tokens[:, 0], 8),
            (context.pool.lengths, 1),
            (context.history[:, -1], 0),
            (replies.tokens[:, 0], 8),
        ]:
            before = policy.log_probs(context, replies)
            part.fill_(value)
            after = policy.log_probs(context, replies)
            assert not torch.allclose(before, after)
            torch.testing.assert_close(after, copy.deepcopy(policy).log_probs(context, replies))


def test_weights_made_in_inference_mode_can_change_too():
    with torch.inference_mode(), mixed_precision(CPU, "bfloat16"):
        inputs, weight = torch.ones(1, 64), torch.ones(1, 64)
        assert linear(inputs, weight) == 64
        in_place(weight)
        assert linear(inputs, weight) == 65


def test_a_result_is_kept_only_inside_a_block_and_without_gradients():
    weights = [torch.ones(2)]

    def kept():
        return cached_for_weights(weights, "name", object) is cached_for_weights(weights, "name", object)

    with torch.no_grad():
        assert not kept()
    with mixed_precision(CPU):
        assert not kept()
        with torch.no_grad():
            assert kept()


def test_a_pass_without_gradients_does_not_cost_the_next_one_its_gradients():
    layer, inputs = torch.nn.Linear(2, 1), torch.ones(1, 2)
    with mixed_precision(CPU, "bfloat16"):
        with torch.no_grad():
            layer(inputs)
        layer(inputs).backward()
    assert layer.weight.grad.tolist() == [[1, 1]]
