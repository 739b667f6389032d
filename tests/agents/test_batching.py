import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import WORDS, toy_examples, toy_policy

from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.loading import load_corpus
from rejoinder.corpora.utterances import TURN_LIMIT
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.trainers.batches import BatchSampler

turns = st.lists(st.sampled_from([*WORDS[:3], "mauve"]), min_size=1, max_size=3).map(
    lambda w: " ".join(w).capitalize()
)
histories = st.lists(st.lists(turns, max_size=4), min_size=1, max_size=4)


@given(histories, histories, turns)
def test_contexts_keep_their_text_through_every_operation(first, second, reply):
    vocabulary = WordVocabulary(WORDS)
    joined, both = (
        Context.cat([Context.of(first, vocabulary), Context.of(second, vocabulary)]),
        first + second,
    )
    assert joined.texts(vocabulary) == joined.shared().texts(vocabulary) == both
    assert len(joined.shared().pool) == len({turn for history in both for turn in history})
    assert joined.recent(2).texts(vocabulary) == [history[-2:] for history in both]
    assert joined.repeat(2).texts(vocabulary) == [history for history in both for _ in range(2)]
    later = joined.then(vocabulary.encode([reply] * len(both)))
    assert later.texts(vocabulary) == [[*history, reply] for history in both]
    assert later.own_slot()[1].tolist() == [len(history) > 0 for history in both]


def test_examples_are_the_corpus_in_order_and_share_their_turns():
    examples = toy_examples(toy_policy(), 4)
    texts = examples.vocabulary.texts(examples.utterances(examples.turns))
    context, replies = examples.batch(examples.replies)
    assert examples.vocabulary.texts(replies) == [text for turn, text in enumerate(texts) if turn % 3]
    assert context.texts(examples.vocabulary) == [
        texts[turn - turn % 3 : turn] for turn in range(12) if turn % 3
    ]
    assert len(context.pool) == 8
    assert context.speakers[1].tolist() == [0, 1]


def test_an_epoch_holds_every_turn_once_and_the_next_has_another_order():
    examples = toy_examples(toy_policy())
    feed = BatchSampler(examples, examples.turns, 30, 4, seed=0)
    first, second = (
        np.concatenate([feed._turns(e * feed.batches + i) for i in range(feed.batches)]) for e in (0, 1)
    )
    assert sorted(first) == sorted(second) == examples.turns.tolist()
    assert first.tolist() != second.tolist()


def test_a_huge_turn_is_cut_to_the_limit():
    assert torch.equal(WordVocabulary(WORDS).encode(["red " * 250_000]).lengths, torch.tensor([TURN_LIMIT]))


def test_dailydialogs_known_leaks_are_found(real_corpora):
    corpus = load_corpus(real_corpora / "dailydialog")
    vocabulary = WordVocabulary.fit(corpus, 25_000)
    train, test = (Examples(corpus, split, vocabulary) for split in ("train", "test"))
    assert np.isin(test.pairs[test.replies], train.pairs[train.replies]).sum() == 1622
    assert 660 <= len(test.unseen_openers(train)) <= 700
