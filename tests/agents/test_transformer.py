import numpy as np
import pytest
import torch
import torch.nn.functional as F
from toys import HISTORIES, every_reply, toy_context, toy_transformer

from rejoinder.agents.decoding import generate
from rejoinder.agents.policy import Policy
from rejoinder.agents.transformer import prefixes
from rejoinder.agents.transformer.policy import BRIEF, OTHERS, OWN, ROTARY_BASE
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import START
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.decoding import SAMPLE, Decoding

REPLIES = ["red", "blue gold gold ?", "teal mauve", "green pink red", "grey"]
BRIEFS = ["gold", "", "teal teal", "gold", "pink ?"]


def briefed(policy):
    return toy_context(policy).briefed(policy.vocabulary.encode(BRIEFS))


def textbook(policy, brief, history, label, reply):
    """One sequence alone, with PyTorch's own attention, and rotations written out."""
    parts = [
        (BRIEF, brief),
        *(((OWN, OTHERS)[(len(history) - at) % 2], text) for at, text in enumerate(history)),
    ]
    rows = [
        (token, kind, place)
        for kind, text in [*parts, (OWN + 1 + label, reply)]
        for place, token in enumerate([START, *policy.vocabulary.ids_of(text)])
    ]
    tokens, kinds, places = torch.tensor(rows).T
    hidden = policy.embedding(tokens) + policy.kinds(kinds) + policy.places(places)
    angles = torch.arange(len(rows))[:, None] * ROTARY_BASE ** -torch.linspace(0, 1, 16).double()

    def rotated(x):
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)

    for block in policy.blocks:
        query, key, value = block.attention_in(block.norms[0](hidden)).split([64, 32, 32], 1)
        query, key, value = (
            rotated(query.view(-1, 2, 32).transpose(0, 1)),
            rotated(key).expand(2, -1, -1),
            value.expand(2, -1, -1),
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + block.attention_out(attended.transpose(0, 1).flatten(1))
        hidden = hidden + block.narrow(block.widen(block.norms[1](hidden)).relu())
    said = policy.vocabulary.encode(reply)
    return policy.output.log_prob(policy.readout(policy.norm(hidden[-said.width :])), said.tokens[0]).sum()


@pytest.mark.parametrize("spare", [0, 10**9])
def test_shared_prefixes_give_the_textbooks_values_and_gradients(spare, monkeypatch):
    monkeypatch.setattr(prefixes, "SPARE_SCORES", spare)
    policy = toy_transformer().double()
    # Rows that repeat, that branch, and that continue another.
    histories = [*HISTORIES, HISTORIES[0], HISTORIES[0], [*HISTORIES[0], "red", "blue"]]
    briefs, replies, labels = (
        [*BRIEFS, *["gold"] * 3],
        [*REPLIES, "red", "red blue", "?"],
        [-1, 1, 0, 1, 0, -1, -1, -1],
    )
    context = (
        Context.of(histories, policy.vocabulary)
        .briefed(policy.vocabulary.encode(briefs))
        .asking(torch.tensor(labels))
    )
    fast = policy.log_probs(context, policy.vocabulary.encode(replies)).sum(1)
    slow = torch.stack(
        [textbook(policy, *row) for row in zip(briefs, histories, labels, replies, strict=True)]
    )
    torch.testing.assert_close(fast, slow)
    weights, mix = list(policy.parameters()), torch.arange(1.0, 9.0).double()
    torch.testing.assert_close(
        *(torch.autograd.grad(each @ mix, weights, materialize_grads=True) for each in (fast, slow))
    )


def test_stepping_equals_teacher_forcing(monkeypatch):
    policy = toy_transformer()
    context, replies = briefed(policy), policy.vocabulary.encode(REPLIES)
    fast = policy.log_probs(context, replies)
    monkeypatch.setattr(type(policy), "teacher_force", Policy.teacher_force)
    with torch.no_grad():
        torch.testing.assert_close(policy.log_probs(context, replies), fast, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_state_outlives_the_reading_of_other_contexts():
    policy = toy_transformer()
    token = torch.full((5,), START)
    state = policy.step(policy.start(briefed(policy)), token)[1]
    expected = policy.step(state, token + 3)[0]
    policy.step(policy.start(toy_context(policy)), token)
    torch.testing.assert_close(policy.step(state, token + 3)[0], expected, atol=1e-4, rtol=1e-4)


def test_the_cache_between_turns_changes_no_reply_and_reads_no_turn_again():
    policy, read = toy_transformer(), []

    def talk():
        context, said = toy_context(policy).asking(-1), []
        for turn in range(6):
            said.append(generate(policy, context, SAMPLE, np.random.default_rng(turn)))
            context = context.then(said[-1])
        return [policy.vocabulary.texts(replies) for replies in said]

    policy.blocks[0].register_forward_hook(lambda _, inputs, __: read.append(len(inputs[0])))
    afresh, without = talk(), sum(read)
    with mixed_precision(policy.device, "float32"):
        assert talk() == afresh
    assert sum(read) - without < 0.75 * without


def test_a_wide_beam_is_exhaustive_search():
    policy = toy_transformer(words=3)
    context, replies = briefed(policy), every_reply(policy, 3)
    replies = replies[replies.ended]
    best = [
        policy.log_probs(context[row : row + 1].repeat(len(replies)), replies, SAMPLE).sum(1).argmax()
        for row in range(5)
    ]
    found = generate(policy, context, Decoding("beam", beam=60, max_tokens=3))
    assert found.ids() == replies[torch.stack(best)].ids()


def test_it_forgets_old_turns_but_never_its_brief():
    policy = toy_transformer(context_turns=2)
    context = Context.of(
        [
            ["red", "blue", "gold", "?"],
            ["pink", "teal", "gold", "?"],
            ["red", "blue", "teal", "?"],
            ["red", "blue", "gold", "?"],
        ],
        policy.vocabulary,
    )
    context = context.briefed(policy.vocabulary.encode(["red", "red", "red", "blue"]))
    first, same, *others = policy.log_probs(context, policy.vocabulary.encode(["red"] * 4))
    torch.testing.assert_close(first, same)
    assert not any(torch.allclose(first, other) for other in others)


def test_the_next_label_model_is_the_same_in_training_and_in_choosing():
    policy = toy_transformer()
    context = briefed(policy)
    scored = policy.score(context, policy.vocabulary.encode(REPLIES)).label_log_probs()
    torch.testing.assert_close(scored, policy.label_log_probs(policy.start(context)), atol=1e-4, rtol=1e-4)
