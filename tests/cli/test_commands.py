import csv
import json
import shutil
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rejoinder
from rejoinder.cli.main import COMMANDS
from rejoinder.corpora.tokeniser import tokenise
from rejoinder.settings.pretrain import SIZES
from rejoinder.settings.recipe import built_in, load_recipe
from rejoinder.storage.provenance import ModelCorpus

BRIEF = ["--width", 16, "--embedding", 16, "--steps", 3]


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def unlabelled(tmp_path):
    dialogues = [
        {"turns": [f"wie geht es {i}?", f"gut danke {i % 7}", "ach so", f"tschüss {i}"]} for i in range(60)
    ]
    return write_lines(tmp_path / "german.jsonl", dialogues)


def test_help_for_every_command_imports_no_torch():
    script = (
        "import sys, contextlib\nfrom rejoinder.cli.main import COMMANDS, main\n"
        "for name in COMMANDS:\n    with contextlib.suppress(SystemExit):\n"
        "        main([*name.split(), '--help'])\n"
        "sys.exit(any(name in sys.modules for name in ('torch', 'numpy', 'pydantic')))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(f"usage: rejoinder {name}" in result.stdout for name in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("corpus inspekt starter", "Did you mean 'corpus inspect'"),
        ("run controlable", "Did you mean 'controllable'"),
        ("run --set tuned.stepz=3", "Did you mean 'tuned.steps'"),
        ("run --set steps=3", "pretrained.steps or tuned.steps"),
        ("run --set tuned.steps=0", "tuned.steps = 0"),
        ("run --set tuned.learning_rate=nan", "tuned.learning_rate"),
        ("run --set tuned.acts=qestion --set tuned.env=dialogue", "Did you mean 'question'"),
        ("run --set tuned.partner=nowhere --set tuned.env=dialogue", "nowhere is not a model"),
        ("run --reward lenght=1", "Did you mean 'length'"),
        ("run self-play --reward discriminator", "needs a model that takes labels"),
        ("run --seed -1", "seed = -1"),
        ("run --device tpu", "Unknown device"),
        ("run --corpus startr", "starter"),
        ("pretrain --out m --polcy ncm", "--policy"),
        ("pretrain --out m --dropout 1", "dropout = 1"),
        ("pretrain --out m --epochs 1e308", "epochs = 1e+308"),
        ("train {ncm} --out m --reward length --kl 1e300", "kl = 1e+300"),
        ("train {ncm} --out m", "at least one --reward"),
        ("train {ncm} --out m --reward length --samples 1", "at least 2"),
        ("train {ncm} --out m --reward length --partner {hred}", "--env dialogue"),
        ("train {ncm} --out {ncm} --reward length --overwrite", "must differ"),
        ("train {hred} --out m --reward discriminator", "--policy ncm"),
        ("chat nowhere", "no such folder"),
        ("chat {ncm} --act qestion", "Did you mean 'question'"),
        ("simulate {hred} --acts question", "takes no label"),
        ("simulate {hred} --decode greedy --top-k 3", "needs --decode sample"),
        ("evaluate {ncm} --vectors absent.vec", "absent.vec"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_written(
    cli, ncm, hred, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments.format(ncm=ncm, hred=hred).split())
    assert result.status
    assert message in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", built_in())
@pytest.mark.parametrize("size", SIZES)
def test_every_recipe_is_valid_at_every_size(name, size):
    stages = load_recipe(name, size, {"seed": 5}, {}).stages
    assert (stages[0].name, stages[-1].name) == ("pretrained", "tuned")
    assert {stage.settings.seed - stage.seed_offset for stage in stages} == {5}


def test_a_run_leaves_models_results_and_logs(finished_run):
    results = json.loads((finished_run / "results.json").read_text())
    assert [model["stage"] for model in results["models"]] == ["pretrained", "tuned"]
    events = EventAccumulator(str(finished_run / "tuned"))
    events.Reload()
    wanted = {"loss/policy", "loss/supervised", "reward_raw/discriminator", "policy/kl", "policy/entropy"}
    assert wanted <= set(events.Tags()["scalars"])
    assert "samples/replies/text_summary" in events.Tags()["tensors"]


@pytest.mark.parametrize("recipe", ["kawano-2019", "li-2016"])
def test_the_papers_recipes_run_and_print_the_published_figures(cli, tmp_path, recipe):
    sets = ["evaluate.pairs=60", "evaluate.runs=1", "evaluate.openers=20"]
    for stage in load_recipe(recipe, "tiny", {}, {}).stages:
        own = (
            ["steps=4", "prompts=2", "openers_kept=1"]
            if stage.source
            else ["steps=3", "width=16", "embedding=16"]
        )
        sets += [f"{stage.name}.{setting}" for setting in own]
    command = [
        "run",
        recipe,
        "--out",
        tmp_path / "r",
        "--max-tokens",
        6,
        *(w for s in sets for w in ("--set", s)),
    ]
    result = cli(*command)
    assert result.status == 0, result.err
    assert ("(39.70)" if recipe == "kawano-2019" else "(4.48)") in result.out
    again = cli(*command)
    assert "already finished" in again.err
    assert again.out == result.out
    assert "seed was 0, now 1" in cli(*command, "--seed", 1).err


def test_an_unlabelled_corpus_gets_a_recipe_that_needs_no_labels(cli, unlabelled, tmp_path):
    refused = cli("run", "controllable", "--corpus", unlabelled, "--out", tmp_path / "r")
    assert "needs labels" in refused.err
    assert not (tmp_path / "r").exists()
    sets = [
        "pretrained.steps=3",
        "pretrained.width=16",
        "tuned.steps=2",
        "tuned.prompts=4",
        "tuned.on_collapse=continue",
    ]
    result = cli(
        "run",
        "--corpus",
        unlabelled,
        "--out",
        tmp_path / "r",
        "--json",
        *(w for s in sets for w in ("--set", s)),
    )
    assert "the recipe is self-play" in result.err
    assert "turns_strict" in json.loads(result.out)["models"][1]


def test_a_corpus_too_small_to_split_is_refused(cli, tmp_path):
    result = cli(
        "pretrain",
        "--corpus",
        write_lines(tmp_path / "one.jsonl", [{"turns": ["a", "b"]}]),
        "--out",
        tmp_path / "m",
    )
    assert "too small to split" in result.err


def test_a_corpus_without_a_validation_split_lends_some_of_train_and_none_of_test(tmp_path):
    records = [
        {"split": "test" if i < 5 else "train", "turns": [f"ask {i}", f"answer {i}"]} for i in range(35)
    ]
    model = rejoinder.pretrain(
        write_lines(tmp_path / "c.jsonl", records), tmp_path / "m", rejoinder.PretrainSettings(steps=1)
    )
    data = ModelCorpus(model).data
    replies = [
        model.vocabulary.texts(data.split(name).utterances(data.split(name).replies))
        for name in ("test", "train", "validation")
    ]
    assert replies == [[f"answer {i}" for i in range(*span)] for span in ((0, 5), (5, 32), (32, 35))]


def test_any_column_can_be_the_label_and_a_label_unseen_in_training_is_left_out(cli, tmp_path):
    def dialogue(i, split, mood):
        return {
            "split": split,
            "turns": [{"text": f"hi {i}", "mood": "calm"}, {"text": f"{mood} reply", "mood": mood}],
        }

    records = [
        dialogue(i, split, ["calm", "cross"][i % 2])
        for split in ("train", "validation", "test")
        for i in range(20)
    ]
    corpus = write_lines(tmp_path / "moods.jsonl", [*records, dialogue(99, "test", "giddy")])
    assert cli("pretrain", "--corpus", corpus, "--label", "mood", "--out", tmp_path / "m", *BRIEF).status == 0
    results = json.loads(cli("evaluate", tmp_path / "m", "--json", "--runs", 1).out)
    assert set(results["models"][0]["labels_sampled"]["labels"]) == {"calm", "cross"}
    assert (results["judge"]["majority"], results["judge"]["accuracy"]) == (0.5, 1)


def test_init_keeps_what_the_model_knew_and_adds_the_new_words(cli, ncm, unlabelled, tmp_path):
    result = cli(
        "pretrain",
        "--corpus",
        unlabelled,
        "--init",
        ncm,
        "--out",
        tmp_path / "m",
        "--steps",
        1,
        "--learning-rate",
        1e-9,
    )
    assert result.status == 0, result.err
    old, new = rejoinder.load_model(ncm), rejoinder.load_model(tmp_path / "m")
    assert new.vocabulary.words[: len(old.vocabulary.words)] == old.vocabulary.words
    assert "tschüss" in new.vocabulary.words
    assert new.labels == old.labels
    greedy = rejoinder.Decoding("greedy")
    assert new.reply("How much is it?", "inform", greedy) == old.reply("How much is it?", "inform", greedy)
    assert (
        "keeps the model's width" in cli("pretrain", "--init", ncm, "--out", tmp_path / "n", "--width", 8).err
    )


def test_corpus_label_marks_its_acts_as_model_labelled(cli, ncm, unlabelled, tmp_path):
    assert cli("corpus", "label", unlabelled, "--with", ncm, "--out", tmp_path / "acts.jsonl").status == 0
    records = lines(tmp_path / "acts.jsonl")
    assert len(records) == 60
    assert all(record["model_labelled"] == ["act"] for record in records)
    assert {turn["act"] for record in records for turn in record["turns"]} <= set(
        rejoinder.load_model(ncm).labels
    )


def test_a_toml_mixture_equals_the_same_on_the_command_line(cli, hred, tmp_path, cpu_only):
    (tmp_path / "mix.toml").write_text(
        'steps = 2\nprompts = 4\nkl = 9\n[reward]\n"length(target=12)" = 0.1\nrepetition = -1\n'
    )
    cli("train", hred, "--config", tmp_path / "mix.toml", "--kl", 0.02, "--out", tmp_path / "a")
    rewards = ["--reward", "length(target=12)=0.1", "--reward", "repetition=-1"]
    cli("train", hred, *rewards, "--steps", 2, "--set", "prompts=4", "--out", tmp_path / "b")
    a, b, start = (
        rejoinder.load_model(path).card.files["weights.safetensors"]
        for path in (tmp_path / "a", tmp_path / "b", hred)
    )
    assert a == b != start


def test_training_against_a_partner_of_another_kind_and_vocabulary(cli, ncm, unlabelled, tmp_path):
    cli(
        "pretrain",
        "--corpus",
        unlabelled,
        "--policy",
        "seq2seq",
        "--cell",
        "gru",
        "--out",
        tmp_path / "other",
        *BRIEF,
    )
    options = [
        "--env",
        "dialogue",
        "--partner",
        tmp_path / "other",
        "--acts",
        "question,inform",
        "--algorithm",
        "ppo",
    ]
    result = cli(
        "train", ncm, *options, "--reward", "length", "--steps", 2, "--prompts", 4, "--out", tmp_path / "m"
    )
    assert result.status == 0, result.err
    cli(
        "simulate",
        tmp_path / "m",
        tmp_path / "other",
        "--dialogues",
        4,
        "--turns",
        4,
        "--no-early-stop",
        "--out",
        tmp_path / "d.jsonl",
    )
    for dialogue in lines(tmp_path / "d.jsonl"):
        for turn, model in zip(dialogue["turns"][1:], [ncm, tmp_path / "other"] * 2, strict=True):
            assert set(tokenise(turn["text"])) <= set(rejoinder.load_model(model).vocabulary.words)


@pytest.mark.parametrize(
    "decode", [["greedy"], ["beam"], ["beam", "--rerank", 0.5], ["sample", "--top-p", 0.9]]
)
def test_generate_writes_each_line_back_in_order(cli, ncm, tmp_path, decode):
    contexts = [["Any plans?"], [], [""], ["xqzzy plugh"], "I ’ m late", ["word " * 200_000], ["hi"] * 300]
    records = [{"n": n, "context": context, "act": "Question"} for n, context in enumerate(contexts)] + [
        {"context": ["hi"]}
    ]
    command = [
        "generate",
        ncm,
        "--input",
        write_lines(tmp_path / "in.jsonl", records),
        "--decode",
        *decode,
        "--out",
        tmp_path / "out.jsonl",
    ]
    assert cli(*command).status == 0
    written = lines(tmp_path / "out.jsonl")
    assert all(line["reply"] and "<unk>" not in line["reply"] for line in written)
    assert [
        {key: line[key] for key in record} for line, record in zip(written, records, strict=True)
    ] == records
    assert written[-1]["act"] in rejoinder.load_model(ncm).labels
    assert "--overwrite" in cli(*command).err
    assert cli(*command, "--overwrite").status == 0
    assert lines(tmp_path / "out.jsonl") == written


@pytest.mark.parametrize("bad", [{"context": 3}, {"contxt": []}, {"context": [], "act": "qestion"}, [1]])
def test_a_bad_line_is_named_and_nothing_is_lost(cli, ncm, tmp_path, bad):
    (tmp_path / "out.jsonl").write_text('{"reply": "precious"}')
    source = write_lines(tmp_path / "in.jsonl", [{"context": ["hi"]}, bad])
    result = cli("generate", ncm, "--input", source, "--out", tmp_path / "out.jsonl", "--overwrite")
    assert "in.jsonl, line 2" in result.err
    assert (tmp_path / "out.jsonl").read_text() == '{"reply": "precious"}'


def test_chat_takes_an_act_for_one_turn_or_until_changed(cli, ncm):
    typed = "/question hello\n\n/directive\nhi\n/inform so\nwell\n"
    typed += "/qestion x\n/reset\n/auto\nagain\n/quit\nunheard\n"
    result = cli("chat", ncm, "--decode", "greedy", stdin=typed)
    acts = [line.partition("[")[2].partition("]")[0] for line in result.out.splitlines()]
    assert acts[:4] == ["question", "directive", "inform", "directive"]
    assert len(acts) == 5
    assert "Did you mean '/question'" in result.err
    replies = {cli("chat", ncm, "--seed", 1, stdin=f"{text} late\n").out for text in ("I ’ m", "I’m", "I'm")}
    assert len(replies) == 1


def test_simulate_writes_a_corpus_that_starts_with_the_openers(cli, ncm, tmp_path):
    (tmp_path / "openers.txt").write_text("Zoë's \x1b[31m[bold]here!\n\nHow much is it?\n", encoding="utf-8")
    options = [
        "--openers",
        tmp_path / "openers.txt",
        "--dialogues",
        5,
        "--turns",
        3,
        "--no-early-stop",
        "--acts",
        "inform",
    ]
    result = cli(
        "simulate",
        ncm,
        *options,
        "--reward",
        "length=2",
        "--reward",
        "information-flow=0",
        "--out",
        tmp_path / "d.jsonl",
    )
    assert "\x1b" not in result.out
    assert "[bold]here" in result.out
    dialogues = lines(tmp_path / "d.jsonl")
    assert [dialogue["turns"][0]["text"][:3] for dialogue in dialogues] == ["Zoë", "How", "Zoë", "How", "Zoë"]
    for dialogue in dialogues:
        replies = dialogue["turns"][1:]
        assert (dialogue["stop"], [turn["speaker"] for turn in replies]) == ("cap", ["B", "A", "B"])
        assert ["information-flow" in turn["terms"] for turn in replies] == [False, True, True]
        assert all(turn["reward"] == pytest.approx(2 * turn["terms"]["length"], abs=1e-3) for turn in replies)
    assert json.loads(cli("corpus", "inspect", tmp_path / "d.jsonl", "--json").out)["utterances"] == 20
    scored = [
        json.loads(line)
        for line in cli(
            "score", ncm, "--input", tmp_path / "d.jsonl", "--reward", "length=2"
        ).out.splitlines()
    ]
    expected = [turn["reward"] for dialogue in dialogues for turn in dialogue["turns"][1:]]
    assert [line["reward"] for line in scored] == pytest.approx(expected, abs=1e-3)


def test_evaluates_dialogue_figures_equal_a_recount_of_simulated_dialogues(cli, hred, tmp_path):
    texts = ["How much is it?", "Where is the station?", "I need a table.", "Good morning!"]
    corpus = lines_of_starter(cli, tmp_path, texts)
    figures = json.loads(cli("evaluate", hred, "--corpus", corpus, "--measure", "dialogues", "--json").out)[
        "models"
    ][0]
    settings, greedy = rejoinder.SimulateSettings(turns=20, early_stop=False), rejoinder.Decoding("greedy")
    openers = [f"{text} zz" for text in texts]
    dialogues = [
        [tokenise(turn["text"]) for turn in d["turns"]]
        for d in rejoinder.simulate(hred, None, settings, greedy, openers=openers)
    ]

    def length(turns):
        words = [[token for token in turn if any(map(str.isalnum, token))] for turn in turns]
        for index in range(1, 21):
            own = set(words[index])
            looped = any(
                len(own & set(other)) > 0.8 * max(len(own), len(set(other))) for other in words[:index]
            )
            if looped or " ".join(words[index]) in rejoinder.metrics.endings.DULL_REPLIES:
                return index - 1
        return 20

    assert figures["turns_strict"] == sum(map(length, dialogues)) / 4
    replies = [reply for turns in dialogues for reply in turns[1:6]]
    assert figures["distinct_1"] == len({token for reply in replies for token in reply}) / sum(
        map(len, replies)
    )


def lines_of_starter(cli, tmp_path, openers):
    """The starter corpus, with a test split that opens with just `openers`."""
    cli("corpus", "convert", "starter", "--out", tmp_path / "starter.jsonl")
    kept = [record for record in lines(tmp_path / "starter.jsonl") if record["split"] != "test"][-600:]
    return write_lines(
        tmp_path / "mine.jsonl", [*kept, *({"split": "test", "turns": [f"{o} zz", "ok"]} for o in openers)]
    )


def test_compared_models_share_a_judge_and_get_intervals_and_tests(cli, ncm, hred, tmp_path):
    shutil.copytree(ncm, tmp_path / "twin", ignore=shutil.ignore_patterns("helpers"))
    (tmp_path / "tiny.vec").write_text("2 2\nthe 1 0\nyou 0.5 1\n")
    command = [
        "evaluate",
        ncm,
        tmp_path / "twin",
        hred,
        "--pairs",
        150,
        "--runs",
        2,
        "--openers",
        20,
        "--vectors",
        tmp_path / "tiny.vec",
    ]
    results = json.loads(cli(*command, "--json").out)
    first, twin, other = results["models"]
    assert "tiny.vec" in results["vectors"]
    assert not (tmp_path / "twin" / "helpers").exists()
    assert set(twin["p_values"].values()) == {1}
    assert twin["control_any"] == first["control_any"]
    assert "control_sampled" not in other
    assert first["intervals"]["perplexity"][0] < first["perplexity"] < first["intervals"]["perplexity"][1]
    assert sum(map(sum, first["labels_sampled"]["confusion"])) == 300
    assert first["labels_sampled"]["accuracy"] == pytest.approx(first["control_sampled"])
    assert {"perplexity", "nist_beam", "control_any", "macro_f1_sampled", "distinct_2_beam"} <= set(
        first["unseen"]
    )
    assert f"{first['perplexity']:.2f}" in cli(*command).out


def test_audit_flags_the_cheat_and_the_term_that_pays_for_it(cli, hred):
    found = json.loads(
        cli("audit", hred, "--reward", "length(target=30)=1", "--reward", "repetition=0.1", "--json").out
    )
    assert (found["cheats"][0]["kind"], found["cheats"][0]["paid_by"]) == ("longest possible", "length")
    assert found["kinds"]["empty"]["terms"]["length"] == {"mean": 0, "spread": 0}
    assert "empty" not in [cheat["kind"] for cheat in found["cheats"]]
    assert (
        "'one stock reply' would out-earn real replies"
        in cli("audit", hred, "--reward", "mutual-information").out
    )


def test_ratings_go_out_blind_and_come_back_as_tables(cli, finished_run, tmp_path):
    models, sheet = [finished_run / "pretrained", finished_run / "tuned"], tmp_path / "sheet.csv"
    assert cli("ratings", "export", *models, "--per-act", 3, "--out", sheet).status == 0
    key = json.loads((tmp_path / "sheet.key.json").read_text())["items"]
    heading, *rows = csv.reader(sheet.read_text(encoding="utf-8-sig").splitlines(keepends=True))
    assert len(rows) == 24
    assert sorted(item["label"] for item in key.values()) == sorted(
        rejoinder.load_model(models[0]).labels * 6
    )
    with sheet.open("w", newline="", encoding="utf-8") as handle:
        csv.writer(handle).writerows([heading, *([*row[:-2], "2", key[row[0]]["label"]] for row in rows)])
    assert cli("ratings", "score", sheet, "--key", tmp_path / "sheet.key.json").out.count("1.0000") == 8


def test_rewards_lists_options_and_checks_a_users_own(cli, tmp_path):
    assert json.loads(cli("rewards", "--json").out)["length"]["options"] == {"target": None}
    (tmp_path / "mine.py").write_text("def short(history, reply):\n    return -len(reply)\n")
    assert "short passes" in cli("rewards", "--check", f"{tmp_path}/mine.py:short").out


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_model_trained_on_a_gpu_opens_on_a_cpu(cli, tmp_path):
    assert cli("pretrain", "--device", "cuda", "--cell", "gru", "--out", tmp_path / "m", *BRIEF).status == 0
    assert rejoinder.load_model(tmp_path / "m", "cpu").reply("Hello.")
