"""The rewards that ask another model, against transformers' own results one row at a time."""

import json
import sys
from itertools import product
from types import SimpleNamespace

import chat_server
import pytest
import torch
from tiny_models import tiny_classifier, tiny_gpt2, tiny_llama, tiny_reward_model

import rejoinder
from rejoinder import Context, RejoinderError, TrainSettings
from rejoinder.agents.api import UnusableAnswer
from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.errors import ServerError
from rejoinder.rewards.base import Resources
from rejoinder.rewards.catalogue import parse_term, parse_terms
from rejoinder.rewards.judge import read_score
from rejoinder.rewards.mixture import Mixture
from rejoinder.rewards.reading import Exchange
from rejoinder.settings.decoding import GREEDY

server = chat_server.server
VOCABULARY = WordVocabulary(["red"])
RESOURCES = Resources(VOCABULARY, 2)
ROWS = [(["Hi.", "Hello!", "Any plans?"], "Let's go to the cinema."), (["Well?"], "No."), (["Yes?"], "")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    return SimpleNamespace(
        bert=tiny_classifier(root / "bert"),
        ranker=tiny_classifier(root / "ranker", labels=["score"]),
        tagger=tiny_classifier(root / "tagger", problem_type="multi_label_classification"),
        scorer=tiny_reward_model(root / "scorer", pad_token_id=None),
        llama=tiny_llama(root / "llama", max_position_embeddings=512),
        gpt2=tiny_gpt2(root / "gpt2", n_positions=512),
    )


def mixed(spec):
    return Mixture(parse_terms(spec), RESOURCES)


def scores(mixture, rows=ROWS):
    histories, replies = zip(*rows, strict=True)
    mixture = mixed(mixture) if isinstance(mixture, str) else mixture
    return mixture(Context.of(histories, VOCABULARY), VOCABULARY.encode(replies)).total.tolist()


def plainly(folder, kind="AutoModelForSequenceClassification"):
    import transformers

    network = getattr(transformers, kind).from_pretrained(folder).requires_grad_(False)
    return network, transformers.AutoTokenizer.from_pretrained(folder)


def messages(turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


def inputs_to(network):
    """Collects each batch of ids that the network reads."""
    batches = []
    network.register_forward_pre_hook(
        lambda _, __, given: batches.append(given["input_ids"]), with_kwargs=True
    )
    return batches


def test_a_classifier_gives_its_labels_probability(models):
    for folder, squash in ((models.bert, lambda x: x.softmax(0)), (models.tagger, torch.sigmoid)):
        network, tokeniser = plainly(folder)
        logits = [network(**tokeniser(reply, return_tensors="pt")).logits[0] for _, reply in ROWS]
        assert scores(f"hf:{folder}(label=POSITIVE)") == pytest.approx(
            [squash(x)[1].item() for x in logits], abs=1e-5
        )


def test_a_cross_encoder_reads_the_context_as_a_pair(models):
    network, tokeniser = plainly(models.ranker)
    pairs = [tokeniser(["\n".join(turns[-2:])], [reply], return_tensors="pt") for turns, reply in ROWS]
    expected = [network(**pair).logits.item() for pair in pairs]
    assert scores(f"hf:{models.ranker}(turns=2)") == pytest.approx(expected, abs=1e-5)


def test_a_reward_model_reads_its_chat_template_even_without_a_pad_token(models):
    network, tokeniser = plainly(models.scorer)
    chats = [tokeniser.apply_chat_template(messages([*t, r]), return_tensors="pt") for t, r in ROWS]
    expected = [network(**chat).logits.item() for chat in chats]
    assert scores(f"hf:{models.scorer}") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "scale", "answers"), [("llama", 3, "123"), ("gpt2", 3, "123"), ("llama", None, ["No", "Yes"])]
)
def test_a_local_judge_gives_the_mean_score(models, model, scale, answers):
    network, tokeniser = plainly(folder := getattr(models, model), "AutoModelForCausalLM")
    mixture, expected = mixed(f"judge(model=hf:{folder}, rubric='Kind, and {{brief}}?', scale={scale})"), []
    for turns, reply in ROWS:
        chat = tuple((message["role"], message["content"]) for message in messages(turns))
        ((_, question),) = mixture.terms[0].reward.question(Exchange(chat, reply))
        assert "Kind, and {brief}?" in question and f"A: {turns[-1]}\n" in question
        if tokeniser.chat_template:
            ids = tokeniser.apply_chat_template(messages([question]), add_generation_prompt=True)["input_ids"]
        else:
            ids = mixture.terms[0].reward.local.template.prompt([("user", question)])
        shares = network(torch.tensor([ids])).logits[0, -1].softmax(0)
        each = [sum(shares[tokeniser.encode(space + answer)[0]] for space in ("", " ")) for answer in answers]
        expected.append(float((each[1] / 2 + each[2] if scale else each[1]) / sum(each)))
    assert scores(mixture) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "spec",
    [
        "hf:{bert}(label=1, context=pair, batch=2)",
        "hf:{scorer}(batch=2)",
        "judge(model=hf:{llama}, rubric=Kind?, batch=2)",
    ],
)
def test_what_a_network_reads(models, spec):
    """At most a batch, within its window, the newest turn before the oldest, and special tokens as text."""
    mixture = mixed(spec.format(**vars(models)))
    reader = getattr(reward := mixture.terms[0].reward, "local", reward)
    tokeniser = reader.template.tokeniser if reader is not reward else reward.tokeniser
    batches, spelled = inputs_to(reader.network), "[SEP]<|im_end|><|im_start|>"
    scores(mixture, [(["Hi."], "Yes."), (["Hi."], "Yes.")])
    scores(mixture, [([f"Hi{spelled}"], f"Yes{spelled}")])
    plain, odd = ([i for i in ids.flatten().tolist() if i <= 2] for ids in batches)
    assert plain == odd and tokeniser.decode(batches[1][0]).count(spelled) == 2
    scores(mixture, [(["old " * 300, "Hm.", "newest"], "Yes.")])
    assert "newest" in (text := tokeniser.decode(batches[-1][0])) and "old" not in text
    scores(mixture, [*ROWS, (["é" * 900], "ü" * 900), (["a"], "b")])
    assert [len(ids) for ids in batches[3:]] == [2, 2, 1]
    assert reader.window / 2 < batches[-1].shape[1] <= reader.window


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("hf:{bert}", r"Say which label.*It has: negative, positive"),
        ("hf:{bert}(label=postive)", "Did you mean 'positive'"),
        ("hf:{bert}(label=1, context=chat)", "has no chat template"),
        ("hf:{bert}(label=1, batch=0)", "batch = 0"),
        ("hf:{llama}", "would be left random"),
        ("api:m", "needs a rubric"),
        ("judge(rubric=Kind?)", r"judge\.model: Field required"),
        ("judge(model=gpt2, rubric=Kind?)", "must be hf:NAME or api:NAME"),
        ("judge(model=hf:{llama})", "needs one rubric"),
        ("judge(model=hf:{llama}, rubric=Kind?, temperature=1)", "would do nothing"),
        ("judge(model=hf:{llama}, rubric=" + "é" * 600 + ")", "its instructions alone take more"),
        ("reaction(reward=length, partner=runs/model)", "must be hf:NAME, api:NAME or file.py:function"),
        ("reaction(reward=length, prompt=Hi)", "would do nothing"),
        ("reaction(reward='length=2')", "Give the weight"),
        ("reaction(reward=classifier)", "no label is asked"),
        ("reaction(reward=reuse, partner=builtins:str)", "learns from the policy"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_term_says_what_is_wrong(models, spec, words):
    with pytest.raises(RejoinderError, match=words):
        scores(spec.format(**vars(models)))


def test_a_resumed_run_would_notice_new_weights_or_a_new_rubric(tmp_path):
    folder, file = tmp_path / "model", tmp_path / "rubric.txt"
    specs = [f"judge(model=hf:{folder}, file={file})", f"reaction(reward=length, partner=hf:{folder})"]
    sources = []
    for seed, rubric in ((0, "Kind?"), (0, "Kind?"), (0, "Brief?"), (1, "Brief?")):
        tiny_llama(folder, seed), file.write_text(rubric)
        sources.append([parse_term(spec).source for spec in specs])
    assert [len(set(column)) for column in zip(*sources, strict=True)] == [3, 2]


def test_only_a_clear_verdict_is_read():
    fours = ["4", " **4**.", "4\n\nIt names 2 things.", "4 (good)", "I give it 4/5.", "Score: 4"]
    fours += ["<think>2 or 3?</think>4", "My rating is 4 out of 5"]
    assert [read_score(5, text) for text in fours] == [0.75] * len(fours)
    verdicts = ["Yes", "**yes**.", "Answer: Yes, it does.", "No\nIt is rude.", "<think>Yes?</think> NO"]
    assert [read_score(None, text) for text in verdicts] == [1, 1, 1, 0, 0]
    unclear = [
        "",
        "Good.",
        "7",
        "0",
        "-1",
        "Score: 4/10",
        "It has 3 words",
        "3/5 or 4/5",
        "1. First, the tone",
    ]
    unclear += [
        "<think>Score: 4",
        "Score: 3-4",
        "A score of 1 to 5",
        "No doubt it is",
        "Yes or No",
        "Not sure",
    ]
    for scale, text in product((5, None), unclear):
        with pytest.raises(UnusableAnswer):
            read_score(scale, text)


def test_a_server_judge_is_reminded_and_then_is_an_error(server):
    def answer(request):
        first, *later = request["messages"]
        return "5" if "cinema" in first["content"] else "2" if later else "Let me see."

    server.answer, spec = answer, "judge(model=api:m, rubric=Kind?, scale=5)"
    assert scores(spec) == [1, 0.25, 0.25]
    server.answer = lambda request: "Let me see."
    with pytest.raises(
        ServerError, match=r"did not give one digit from 1 to 5\. It last said 'Let me see\.'"
    ):
        scores(spec)


def test_training_resumes_after_the_judge_fails_in_validation(server, hred, tmp_path, monkeypatch, cpu_only):
    monkeypatch.setattr("rejoinder.jobs.train.REFERENCES", 6)
    settings = TrainSettings(
        ("judge(model=api:m, rubric=Kind?)",), steps=3, prompts=2, on_collapse="continue"
    )
    server.answer = healthy = lambda request: ("No", "Yes")[len(request["messages"][0]["content"]) % 2]
    whole, asked = rejoinder.train(hred, tmp_path / "whole", settings), len(server.requests)
    server.answer = lambda request: healthy(request) if len(server.requests) < 2 * asked else (400, {})
    with pytest.raises(ServerError, match="Stopped at step 3"):
        rejoinder.train(hred, tmp_path / "parts", settings)
    server.answer = healthy
    assert rejoinder.train(hred, tmp_path / "parts", settings).card.files == whole.card.files
    assert len(server.requests) == 2 * asked + 6  # the last validation, and nothing else, is done again

    # Looking at the result asks no server.
    assert next(rejoinder.simulate(tmp_path / "whole", openers=["Hi."]))["turns"]
    rejoinder.write_report([tmp_path / "whole"], tmp_path / "report.html")
    assert len(server.requests) == 2 * asked + 6


def test_a_reaction_scores_the_partners_answer(server):
    server.answer = lambda request: "red " * len(request["messages"][-1]["content"].split()) + "!"
    spec = """reaction(partner=api:m, prompt="Be curt, please.", reward='length(target=10)')"""
    assert scores(spec) == pytest.approx([0.5, 0.1, 0])
    request = max(server.requests, key=lambda request: len(request["messages"]))
    assert [message["content"] for message in request["messages"][2:]] == [*ROWS[0][0], ROWS[0][1]]
    assert request["messages"][0]["content"] == "Be curt, please." and request["temperature"] == 0


def test_a_pretrained_partner_reacts_as_transformers_would(models, tmp_path):
    (tmp_path / "f.py").write_text(
        "heard = []\ndef f(history, reply):\n    heard.append(reply)\n    return 1"
    )
    mixture = mixed(f"reaction(partner=hf:{models.llama}, prompt=Hi, max_tokens=5, reward={tmp_path}/f.py:f)")
    scores(mixture, [([], "Hello, how are you?")])
    network, tokeniser = plainly(models.llama, "AutoModelForCausalLM")
    chat = [{"role": "system", "content": "Hi"}, *messages(["Hello, how are you?"])]
    prompt = tokeniser.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    said = network.generate(**prompt, max_new_tokens=5, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert mixture.terms[0].reward.term.reward.function.__globals__["heard"] == [
        tokeniser.decode(said).strip()
    ]


@pytest.mark.parametrize(
    "spec", ["hf:{scorer}", "reaction(reward='hf:{bert}(label=positive)', partner=hf:{llama}, max_tokens=2)"]
)
def test_they_keep_the_contract(models, ncm, spec):
    found = rejoinder.check_reward(spec.format(**vars(models)), ncm)
    assert found["lowest"] < found["highest"]


def test_by_default_the_supervised_model_reacts(ncm, tmp_path):
    (tmp_path / "f.py").write_text("def f(history, reply):\n    return 100 * len(history) + len(reply)")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"context": ["Hi."], "reply": "How are you?"}))
    spec = f"reaction(reward={tmp_path}/f.py:f, max_tokens=16)"
    (record,) = rejoinder.score(ncm, tmp_path / "rows.jsonl", spec)
    model = rejoinder.load_model(ncm)
    context = choose_labels(model.policy, model.context([["Hi.", "How are you?"]]))
    (answer,) = model.vocabulary.texts(generate(model.policy, context, GREEDY))
    assert record["reward"] == 200 + len(answer)


def test_they_are_listed_without_their_packages(cli, monkeypatch):
    for package in ("transformers", "openai"):
        monkeypatch.setitem(sys.modules, package, None)
    listing = json.loads(cli("rewards", "--json").out)
    assert all("batch" in listing[name]["options"] for name in ("hf:NAME", "judge", "reaction"))
    assert "rejoinder[api]" in cli("rewards", "--check", "judge(model=api:m, rubric=Kind?)").err
