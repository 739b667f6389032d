from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from toys import POLICIES, every_reply, toy_context, toy_policy

from rejoinder import Context, Policy, State
from rejoinder.agents.decoding import backward_log_probs, generate, uniform
from rejoinder.agents.stepping import beam_search, extend
from rejoinder.corpora.utterances import END, START, UNKNOWN, Utterances
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.settings.decoding import GREEDY, SAMPLE, Decoding

SAMPLINGS = [
    SAMPLE,
    Decoding(temperature=0.6),
    Decoding(temperature=1.7, top_k=4),
    Decoding(top_p=0.7),
    Decoding(top_k=5, top_p=0.8),
    Decoding(temperature=0.8, shortlist=4),
]


@pytest.mark.parametrize("decoding", SAMPLINGS)
def test_samples_come_as_often_as_rescoring_says(decoding):
    policy = toy_policy(max_tokens=2, dropout=0.3)
    context, replies, count = toy_context(policy)[:1], every_reply(policy, 2), 20_000
    with torch.no_grad():
        chances = policy.log_probs(context.repeat(len(replies)), replies, decoding).sum(1).exp().double()
    drawn = generate(policy, context.repeat(count), decoding, np.random.default_rng(0)).fit(2)
    seen = (drawn.tokens[:, None] == replies.tokens).all(2).sum(0)
    assert seen.sum() == count
    assert not seen[chances == 0].any()
    often = chances * count > 5
    assert (
        chisquare(seen[often], (chances[often] / chances[often].sum() * seen[often].sum().item())).pvalue
        > 1e-3
    )


@pytest.mark.parametrize("decoding", SAMPLINGS[1:])
def test_reshaping_equals_the_textbook(decoding):
    policy = toy_policy()
    features, first = torch.randn(20, 8), torch.zeros(20, dtype=torch.bool)
    plain, shaped = (
        policy.output.dense(features, first).exp(),
        policy.output.dense(features, first, decoding).exp(),
    )
    for before, after in zip(plain.tolist(), shaped.tolist(), strict=True):
        weights = np.array(before[: len(after)]) ** (1 / decoding.temperature)
        kept = np.argsort(-weights)[: decoding.top_k or None]
        kept = kept[: np.searchsorted(np.cumsum(weights[kept]) / weights[kept].sum(), decoding.top_p) + 1]
        expected = np.where(np.isin(np.arange(len(after)), kept), weights, 0)
        np.testing.assert_allclose(after, expected / expected.sum(), atol=1e-5)


@pytest.mark.parametrize("cutoffs", [(), (40, 300)])
@pytest.mark.parametrize(
    "cut", [{"top_k": 25}, {"top_p": 0.9}, {"top_k": 90, "top_p": 0.8, "temperature": 0.8}, {"top_k": 5000}]
)
@torch.no_grad()
def test_truncated_samples_from_a_large_vocabulary_follow_its_sorted_distribution(cutoffs, cut):
    from rejoinder.agents.recurrent.embedding import Embedding
    from rejoinder.agents.recurrent.softmax import AdaptiveSoftmax

    torch.manual_seed(0)
    output, features, decoding = (
        AdaptiveSoftmax(Embedding(1000, 8, cutoffs)),
        torch.randn(1, 8),
        Decoding(**cut),
    )
    output.set_prior(1 / torch.arange(1.0, 1001))
    first = torch.zeros(30_000, dtype=torch.bool)
    expected = output.dense(features, first[:1], decoding)[0].exp().double() * len(first)
    seen = output.sample(
        features.expand(len(first), -1), first, decoding, torch.rand(len(first), 2)
    ).bincount(minlength=1000)
    often = expected > 5
    assert not seen[expected == 0].any()
    assert chisquare(seen[often], expected[often] * seen[often].sum() / expected[often].sum()).pvalue > 1e-3


def test_a_nucleus_wider_than_the_first_guess_is_found():
    from rejoinder.agents.recurrent.embedding import Embedding
    from rejoinder.agents.recurrent.softmax import AdaptiveSoftmax

    torch.manual_seed(0)
    output, features = AdaptiveSoftmax(Embedding(1000, 8, (100,))), torch.randn(3, 8) * 0.3
    plain, shaped = output.dense(features).exp(), output.dense(features, None, Decoding(top_p=0.9)).exp()
    assert ((shaped > 0).sum(1) > 256).all()
    torch.testing.assert_close((plain * (shaped > 0)).sum(1), torch.full((3,), 0.9), atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize("seed", range(3))
def test_greedy_takes_the_likeliest_word_of_any_cluster_and_beam_one_is_greedy(kind, seed):
    policy = toy_policy(kind, seed=seed)
    context = toy_context(policy)
    greedy, state, token = generate(policy, context, GREEDY), policy.start(context), torch.full((5,), START)
    for time in range(greedy.width):
        features, state = policy.step(state, token)
        token = policy.output.dense(features, torch.full((5,), time == 0)).argmax(1)
        assert torch.equal(token[greedy.lengths > time], greedy.tokens[greedy.lengths > time, time])
    assert generate(policy, context, Decoding("beam", beam=1)).ids() == greedy.ids()


@pytest.mark.parametrize("kind", POLICIES)
@torch.no_grad()
def test_a_wide_beam_is_exhaustive_search(kind):
    policy = toy_policy(kind, words=6, max_tokens=3)
    context, replies = toy_context(policy), every_reply(policy, 3)
    found, scores = beam_search(policy, policy.start(context), 5, 260, 3, wanted=4)
    for row in range(5):
        exact = policy.log_probs(context[row : row + 1].repeat(len(replies)), replies, SAMPLE).sum(1)
        exact = exact.masked_fill(~replies.ended, -torch.inf).topk(4)  # a reply that ends beats any other
        torch.testing.assert_close(scores[row], exact.values, atol=1e-4, rtol=1e-4)
        assert found[4 * row : 4 * row + 4].ids() == replies[exact.indices].ids()


@pytest.mark.parametrize("kind", POLICIES)
def test_a_reply_does_not_depend_on_its_batch(kind):
    policy = toy_policy(kind)
    context, noise = toy_context(policy), uniform(np.random.default_rng(0), 5, 5, "cpu")

    def replies(rows):
        part = context[rows]
        sampled = extend(
            policy, policy.start(part), Utterances.blank(len(part), 5, "cpu"), SAMPLE, noise[rows]
        )
        return list(
            zip(
                sampled.ids(),
                *(generate(policy, part, d).ids() for d in (GREEDY, Decoding("beam"))),
                strict=True,
            )
        )

    assert replies(slice(None)) == [replies(slice(row, row + 1))[0] for row in range(5)]


@pytest.mark.parametrize("decoding", [GREEDY, Decoding("beam"), Decoding("beam", beam=50), *SAMPLINGS])
def test_replies_are_never_empty_and_hold_no_special_token(decoding):
    policy = toy_policy()
    with torch.no_grad():
        policy.output.biases[0][: END + 1] += 30
        policy.output.biases[0][UNKNOWN] += 30
    replies = generate(policy, toy_context(policy).repeat(20), decoding, np.random.default_rng(0)).ids()
    assert all(reply and min(reply) > END for reply in replies)


@pytest.mark.parametrize("edge", [0.0, float(np.nextafter(np.float32(1), np.float32(0)))])
def test_the_edges_of_the_noise_draw_no_banned_token(edge):
    policy = toy_policy()
    for decoding in SAMPLINGS:
        features, first = torch.randn(50, 8), torch.ones(50, dtype=torch.bool)
        tokens = policy.output.sample(features, first, decoding, torch.full((50, 2), edge))
        assert policy.output.log_prob(features, tokens, first, decoding).isfinite().all()


@torch.no_grad()
def test_reranking_picks_the_beam_with_the_most_mutual_information():
    policy, backward = toy_policy("hred"), toy_policy("seq2seq", seed=1)
    context = toy_context(policy)
    beams, forward = beam_search(policy, policy.start(context), 5, 6, 5, wanted=6)
    total = forward + 3 * backward_log_probs(backward, context.repeat(6), beams)[0].view(5, 6)
    chosen = generate(policy, context, Decoding("beam", beam=6, rerank=3), backward=backward)
    assert total.argmax(1).any()
    assert chosen.ids() == beams[torch.arange(5) * 6 + total.argmax(1)].ids()


class Stutterer(Policy):
    """Saying "red green" again is so likely that no beam of two would ever end."""

    def __init__(self):
        super().__init__(WordVocabulary(["red", "green", "blue"]), max_tokens=12)
        chances = torch.full((7, 7), 1e-9)
        chances[[START, 5, 6], 4:] = torch.tensor([0.9, 0.01, 0.08])
        chances[4, 4:], chances[4:, END] = torch.tensor([0.01, 0.9, 0.08]), 0.005
        self.logits = torch.nn.Parameter(chances.log())

    def start(self, context):
        return State(row=context.turn)

    def step(self, state, token):
        return self.logits[token], state


def test_beam_search_does_not_stutter_to_the_cap():
    policy = Stutterer()
    context = Context.of([["red"], ["blue"]], policy.vocabulary)
    assert not generate(policy, context, Decoding("greedy")).ended.any()
    replies = generate(policy, context, Decoding("beam", beam=2))
    assert replies.ended.all() and all(len(set(pairwise(ids))) == len(ids) - 1 for ids in replies.ids())
