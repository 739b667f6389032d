"""Each reward against a slow, literal version of its formula, one row at a time."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

import rejoinder
from rejoinder.corpora.context import Context
from rejoinder.corpora.tokeniser import is_word, tokenise
from rejoinder.corpora.utterances import END, START
from rejoinder.rewards.catalogue import REWARDS, parse_terms
from rejoinder.storage import helpers
from rejoinder.storage.helper_cache import HelperCache
from rejoinder.storage.mixtures import build_mixture
from rejoinder.storage.provenance import ModelCorpus

CASES = [
    (["Do you like tea?"], "Yes, I like tea, I like tea!"),
    (["Hello.", "Where is the station?"], "OK"),
    (["I need a table.", "For how many?", "For two, please."], "For how many, please?"),
    (["Thanks.", "You're welcome.", "Thanks.", "See you."], "zyzzyva zyzzyva ... thanks"),
    (["Is it far?"], ""),
    (["?", "!"], "..."),
]


@pytest.fixture(scope="module")
def source(ncm):
    return ModelCorpus(rejoinder.load_model(ncm))


def mixed(source, specs):
    return build_mixture(parse_terms(specs), source)


def said(source, texts):
    return source.model.vocabulary.encode(texts, source.model.policy.device)


def scores(source, spec, mixture=None):
    context = source.model.context([history for history, _ in CASES], ["question"] * len(CASES))
    replies = said(source, [reply for _, reply in CASES])
    (term,) = (mixture or mixed(source, [spec]))(context, replies).terms.values()
    return pytest.approx(term.tolist(), abs=2e-4, nan_ok=True)


def words(text):
    return [token for token in tokenise(text) if is_word(token)]


@torch.no_grad()
def per_token(policy, history, reply, label=-1):
    """By stepping through the whole distribution."""
    context = (
        history if isinstance(history, Context) else Context.of([history], policy.vocabulary, policy.device)
    )
    ids = [i if i < len(policy.vocabulary) else 1 for i in policy.vocabulary.ids(tokenise(reply))] + [END]
    state, total = policy.start(context.asking(label)), 0.0
    for previous, token in zip([START, *ids], ids, strict=False):
        features, state = policy.step(state, torch.tensor([previous], device=policy.device))
        total += policy.output.dense(features)[0, token].item()
    return total / len(ids)


def test_length(source):
    assert [min(len(words(reply)), 4) / 4 for _, reply in CASES] == scores(source, "length(target=4)")
    train = source.data.split("train")
    median = np.median(
        [len(words(text)) for text in source.model.vocabulary.texts(train.utterances(train.replies))]
    )
    assert [min(len(words(reply)) / median, 1) for _, reply in CASES] == scores(source, "length")


@pytest.mark.parametrize("n", [1, 2, 3])
def test_repetition(source, n):
    def literal(tokens):
        grams = [tokens[start : start + n] for start in range(len(tokens) - n + 1)]
        return -sum(gram in grams[:index] for index, gram in enumerate(grams)) / max(1, len(grams))

    assert [literal(tokenise(reply)) for _, reply in CASES] == scores(source, f"repetition(n={n})")


@pytest.mark.parametrize("above", [0, 0.5])
def test_turn_repetition(source, above):
    def overlap(a, b):
        return len(a & b) / max(len(a), len(b)) if a or b else 1

    greatest = [
        max(overlap(set(words(turn)), set(words(reply))) for turn in history) for history, reply in CASES
    ]
    assert [-max(0, value - above) / (1 - above) for value in greatest] == scores(
        source, f"turn-repetition(above={above})"
    )


def test_stock_phrases_from_a_list_and_from_the_corpus(source, tmp_path):
    (tmp_path / "my list.txt").write_bytes(b"\xef\xbb\xbfok.\r\n\r\nFOR HOW MANY PLEASE\r\n")
    assert scores(source, f"stock-phrases(file='{tmp_path}/my list.txt')") == [0, -1, -1, 0, 0, 0]
    train = source.data.split("train")
    tally = Counter(
        tuple(words(text)) for text in source.model.vocabulary.texts(train.utterances(train.replies))
    )
    replies = said(source, [" ".join(reply) + "!" for reply, _ in tally.most_common(8)])
    assert (
        mixed(source, ["stock-phrases(count=5)"])(Context.after(replies), replies).total.tolist()
        == [-1] * 5 + [0] * 3
    )


def test_mutual_information(source):
    forward, backward = source.model.policy, helpers.backward_model(source)
    expected = [
        0.25 * per_token(forward, h, reply, 1) + 2 * per_token(backward, [reply], h[-1]) for h, reply in CASES
    ]
    assert expected == scores(source, "mutual-information(forward=0.25, backward=2)")


def test_ease_of_answering(source, tmp_path):
    dull, forward = ["I don't know.", "OK."], source.model.policy
    (tmp_path / "dull.txt").write_text("\n".join(dull))
    expected = [-np.mean([per_token(forward, [reply], answer) for answer in dull]) for _, reply in CASES]
    assert expected == scores(source, f"ease-of-answering(file={tmp_path}/dull.txt)")


@torch.no_grad()
def test_information_flow(source):
    def literal(earlier, reply):
        a, b = (source.model.policy.encoder.utterances(said(source, [t]))[0] for t in (earlier, reply))
        return -math.log(max(0.01, float(a @ b / a.norm() / b.norm())))

    assert [literal(h[-2], reply) if len(h) > 1 else math.nan for h, reply in CASES] == scores(
        source, "information-flow"
    )


def test_coherence(source):
    mixture = mixed(source, ["coherence(forward=2, backward=0.5, negatives=3, clip=0.2)"])
    reward, expected = mixture.terms[0].reward, []
    forward, backward = source.model.policy, helpers.backward_model(source)
    for history, reply in CASES:
        (drawn,) = reward.drawn(source.model.context([history])).tolist()
        elsewhere = max(per_token(forward, reward.bank.context[row : row + 1], reply, 1) for row in drawn)
        rivals = source.model.vocabulary.texts(reward.bank.replies[torch.tensor(drawn)])
        otherwise = max(per_token(backward, [rival], history[-1]) for rival in rivals)
        gains = [
            per_token(forward, history, reply, 1) - elsewhere,
            per_token(backward, [reply], history[-1]) - otherwise,
        ]
        expected.append(np.clip(gains, -0.2, 0.2) @ [2, 0.5])
    assert expected == scores(source, None, mixture)


def test_reuse(source):
    def grams(text):
        tokens = ["<s>", *tokenise(text), "</s>"]
        return list(pairwise(tokens))

    mixture, counts = mixed(source, ["reuse(n=2, memory=10)"]), Counter()
    for batch in (["I like tea!", "OK", "OK"], ["Yes, please?", "OK"]):
        mixture.terms[0].reward.observe(said(source, batch), torch.zeros(len(batch)))
        counts = Counter({gram: count * (1 - len(batch) / 10) for gram, count in counts.items()})
        counts.update(gram for text in batch for gram in grams(text))
    expected = [-np.mean([math.log(1 + counts[gram], 11) for gram in grams(reply)]) for _, reply in CASES]
    assert expected == scores(source, None, mixture)


@pytest.mark.parametrize(
    ("spec", "literal"),
    [
        ("discriminator", lambda p: p[1]),
        ("discriminator(realism=0.5)", lambda p: p[1] / (1 - p[4]) * (1 - p[4]) ** 0.5),
        ("discriminator(power=0.3)", lambda p: p[1] ** 0.3),
        ("implicit-discriminator", lambda p: 1 - p[1]),
        ("classifier", lambda p: p[1]),
    ],
)
@torch.no_grad()
def test_posteriors(source, spec, literal):
    network, model = (
        helpers.classifier(spec.partition("(")[0], source, HelperCache([source.model.directory])),
        source.model,
    )
    shares = [network(model.context([h], ["question"]), said(source, [reply]))[0].exp() for h, reply in CASES]
    assert [literal(row.tolist()) for row in shares] == scores(source, spec)


@pytest.mark.parametrize("name", [name for name in REWARDS if name != "outcome"])
def test_every_reward_keeps_the_contract(ncm, name):
    assert rejoinder.check_reward(name, ncm)["applied"] > 0


def test_rewards_share_a_forward_pass(source, monkeypatch):
    mixture = mixed(source, ["mutual-information(backward=0)", "mutual-information(forward=2, backward=0)"])
    policy, calls = mixture.terms[0].reward.models["forward"].policy, []
    monkeypatch.setattr(
        policy, "start", lambda context, start=policy.start: calls.append(1) or start(context)
    )
    terms = mixture(source.model.context([["Hi."]]), said(source, ["Hello."])).terms
    assert len(calls) == 1
    assert terms["mutual-information-2"] == 2 * terms["mutual-information"]
