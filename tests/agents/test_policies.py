from unittest import mock

import pytest
import torch
from toys import POLICIES, every_reply, toy_context, toy_examples, toy_policy

from rejoinder.agents.policy import Policy
from rejoinder.agents.recurrent.encoder import ContextEncoder
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import END, Utterances
from rejoinder.metrics.likelihood import perplexity
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.decoding import Decoding

REPLIES = ["red", "blue gold gold ?", "teal mauve", "green pink red", "grey"]
EVERY_KIND = [(policy, cell) for policy in POLICIES for cell in ("sru", "gru", "lstm")]


@pytest.mark.parametrize(("kind", "cell"), EVERY_KIND)
def test_teacher_forcing_equals_stepping_and_alone_equals_batched(kind, cell, monkeypatch):
    policy = toy_policy(kind, cell)
    context, replies = toy_context(policy), policy.vocabulary.encode(REPLIES)
    fast = policy.log_probs(context, replies)
    alone = torch.cat([policy.log_probs(context[row : row + 1], replies[row : row + 1]) for row in range(5)])
    torch.testing.assert_close(fast, alone, atol=1e-4, rtol=1e-4)
    monkeypatch.setattr(type(policy), "teacher_force", Policy.teacher_force)
    torch.testing.assert_close(fast, policy.log_probs(context, replies), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", POLICIES)
def test_junk_in_padding_changes_no_loss_or_gradient(kind):
    policy = toy_policy(kind)
    context, replies = toy_context(policy), policy.vocabulary.encode(REPLIES)

    def junk(utterances):
        return Utterances(utterances.tokens.masked_fill(~utterances.mask, 7), utterances.lengths)

    def outcome(context, replies):
        loss = policy.log_probs(context, replies).sum()
        return loss, torch.autograd.grad(loss, list(policy.parameters()), materialize_grads=True)

    dirty = Context(junk(context.pool), context.history, context.speakers, context.label, context.turn)
    torch.testing.assert_close(outcome(context, replies), outcome(dirty, junk(replies)), atol=0, rtol=0)


@pytest.mark.parametrize("cutoffs", [(), (6, 9)])
@pytest.mark.parametrize("tokens", [1, 17, 4096])
def test_a_uniform_model_scores_the_vocabulary_size(cutoffs, tokens):
    policy = toy_policy(cutoffs=cutoffs)
    with torch.no_grad():
        for weight in policy.parameters():
            weight.zero_()
    policy.output.set_prior(torch.ones(len(policy.vocabulary)))
    examples = toy_examples(policy, 6)
    assert perplexity(policy, examples.batch(examples.replies), tokens).value == pytest.approx(12, rel=1e-5)


def test_the_adaptive_softmax_equals_its_definition_in_value_and_gradient():
    policy = toy_policy().double()
    output, embedding = policy.output, policy.output.embedding
    features = torch.randn(12, 8, dtype=torch.float64, requires_grad=True)
    words, gates = (
        features @ embedding.tables[0].T + output.biases[0],
        features @ output.tail_weight.T + output.tail_bias,
    )
    head = torch.cat([words, gates], 1).softmax(1)
    tails = [
        head[:, 5 + i, None]
        * (features @ embedding.projections[i - 1].T @ embedding.tables[i].T + output.biases[i]).softmax(1)
        for i in (1, 2)
    ]
    literal = torch.cat([head[:, :6], *tails], 1).log()
    torch.testing.assert_close(output.dense(features), literal)
    fast, leaves = (
        output.log_prob(features, torch.arange(12)),
        [features, *output.parameters(), *embedding.parameters()],
    )
    torch.testing.assert_close(fast, literal.diagonal())
    torch.testing.assert_close(
        torch.autograd.grad(fast.sum(), leaves), torch.autograd.grad(literal.trace(), leaves)
    )


@pytest.mark.parametrize(
    "decoding", [Decoding(), Decoding(temperature=0.5), Decoding(top_k=3), Decoding(shortlist=4)]
)
def test_the_chances_of_all_replies_add_up_to_one(decoding):
    policy = toy_policy()
    replies = every_reply(policy, 3)
    chances = policy.log_probs(toy_context(policy)[:1].repeat(len(replies)), replies, decoding).sum(1).exp()
    assert chances.sum().item() == pytest.approx(1, abs=1e-4)


def test_only_the_ncm_hears_the_label_and_it_does_so_at_every_step():
    for kind in POLICIES:
        policy = toy_policy(kind)
        context, replies = toy_context(policy), policy.vocabulary.encode(REPLIES)
        calm, loud = (policy.log_probs(context.asking(label), replies)[replies.mask] for label in (0, 1))
        assert (calm != loud).all() if kind == "ncm" else (calm == loud).all()


def test_a_model_reads_exactly_its_context_turns():
    policy = toy_policy("hred", context_turns=2)
    context = toy_context(
        policy, [["red", "blue", "gold"], ["pink", "blue", "gold"], ["red", "teal", "gold"]]
    )
    first, same, other = policy.log_probs(context, Utterances.of([[END + 1]] * 3))
    torch.testing.assert_close(first, same)
    assert not torch.allclose(first, other)


def test_the_gru_over_turns_equals_pytorchs():
    policy = toy_policy("hred")
    reader, state = policy.encoder, None
    for vector, speaker in zip(
        reader.utterances(policy.vocabulary.encode(REPLIES[:3])), (1, 0, 1), strict=True
    ):
        state = reader.turns(vector + reader.speakers[speaker], state)
    torch.testing.assert_close(
        reader(toy_context(policy, [REPLIES[:3], ["red"]])).summary[0], state, atol=1e-5, rtol=1e-4
    )


def test_reading_contexts_and_replies_together_equals_reading_them_apart():
    policy = toy_policy("hred")
    context, replies = toy_context(policy), policy.vocabulary.encode(["teal", "blue", "red", "red", "pink"])
    apart = policy.encoder(context).summary, policy.encoder.utterances(replies)
    torch.testing.assert_close(policy.encoder.with_replies(context, replies), apart, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_remembered_turns_give_what_reading_them_again_does():
    policy = toy_policy("hred")
    contexts = [toy_context(policy)]
    for texts in (["red", "blue", "red", "gold ?", "teal"], ["pink pink", "red green", "grey", "?", "blue"]):
        contexts.append(contexts[-1].then(policy.vocabulary.encode(texts)))
    contexts += [contexts[-1], contexts[0][torch.tensor([3, 3, 1])]]
    expected = [policy.start(context) for context in contexts]
    with (
        mixed_precision(policy.device, "float32"),
        mock.patch.object(ContextEncoder, "_read", autospec=True, side_effect=ContextEncoder._read) as read,
    ):
        torch.testing.assert_close([policy.start(context) for context in contexts], expected)
    assert [len(call.args[1]) for call in read.call_args_list] == [8, 2, 3]
