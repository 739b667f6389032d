import socket
import subprocess
import sys
import threading
import time
import traceback

import chat_server
import gymnasium
import pytest
from chat_server import KEY
from tiny_models import tiny_llama

import rejoinder
from rejoinder import RejoinderError, SimulateSettings, TrainSettings
from rejoinder.agents.api import ChatServer, spoken
from rejoinder.agents.partners import OPENING
from rejoinder.errors import ServerError

server = chat_server.server


def ask(*texts, model="m", **sampling):
    chats = [[("user", text)] for text in texts]
    return ChatServer(model).answers(chats, range(len(chats)), spoken, **sampling)


def test_requests_overlap_up_to_the_limit_and_answers_keep_their_order(server, monkeypatch):
    monkeypatch.setenv("REJOINDER_API_CONCURRENCY", "3")
    together, open_now, most = threading.Barrier(3, timeout=30), [], []

    def answer(request):
        open_now.append(1)
        together.wait()
        most.append(len(open_now))
        together.wait()
        open_now.pop()
        return request["messages"][0]["content"].upper()

    server.answer = answer
    assert ask(*"abcdefghi") == list("ABCDEFGHI")
    assert max(most) == 3 and server.authorisations == {f"Bearer {KEY}"}


def test_passing_failures_and_empty_answers_are_retried(server):
    script = iter([(429, {}), (503, {}), None, " ", "At last."])
    server.answer = lambda request: next(script)
    assert ask("a") == ["At last."]


@pytest.mark.parametrize(
    ("answer", "words", "requests"),
    [
        ((500, {"error": {"message": f"broke on {KEY}"}}), r"status 500: 'broke on \[key\]'", 5),
        ((401, {"error": {"message": f"Bad key {KEY[:-3]}***"}}), "Check OPENAI_API_KEY", 1),
        ((404, {"error": {"message": "no such model"}}), "status 404: 'no such model'", 1),
        ((200, {"choices": []}), "did not answer with a chat completion", 1),
        ("", "asked 3 times and did not give some text", 3),
    ],
)
def test_a_failure_ends_the_batch_and_never_shows_the_key(server, monkeypatch, answer, words, requests):
    monkeypatch.setenv("REJOINDER_API_CONCURRENCY", "1")
    server.answer = lambda request: answer
    with pytest.raises(ServerError, match=words) as caught:
        ask(*"abcd")
    assert KEY[:-3] not in "".join(traceback.format_exception(caught.value))
    assert len(server.requests) == requests


def test_a_silent_or_absent_server(server, monkeypatch):
    monkeypatch.setenv("REJOINDER_API_RETRIES", "0")
    monkeypatch.setenv("REJOINDER_API_TIMEOUT", "0.05")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.replace("//", "//me:secret@"))
    done = threading.Event()
    server.answer = lambda request: done.wait(30) and "Too late."
    with pytest.raises(ServerError, match=rf"api:m at {server.url} did not answer in 0.05 seconds"):
        ask("a")
    done.set()
    monkeypatch.delenv("REJOINDER_API_TIMEOUT")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}/v1")
        with pytest.raises(ServerError, match="cannot be reached"):
            ask("a")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"OPENAI_BASE_URL": "", "OPENAI_API_KEY": ""}, "needs OPENAI_BASE_URL"),
        ({"OPENAI_BASE_URL": "localhost:8000"}, "must be an address"),
        ({"OPENAI_API_KEY": "sk-a\nb"}, "holds a character"),
        ({"REJOINDER_API_CONCURRENCY": "0"}, "at least 1, not '0'"),
    ],
)
def test_the_environment_is_checked_before_anything_is_sent(server, monkeypatch, changes, words):
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RejoinderError, match=words):
        ChatServer("m")


def test_the_partner_hears_its_prompt_and_its_own_turns_as_the_assistant(server, hred):
    settings = SimulateSettings(turns=4, early_stop=False, partner_prompt="Be a baker.")
    server.answer = lambda request: "Fresh Rolls, 2€!"
    (dialogue,) = rejoinder.simulate(hred, "api:org/m:8b", settings, openers=["Good Morning!"])
    texts, last = [turn["text"] for turn in dialogue["turns"]], server.requests[-1]
    assert texts[2] == texts[4] == "Fresh Rolls, 2€!" and last["model"] == "org/m:8b"
    assert [(message["role"], message["content"]) for message in last["messages"]] == [
        ("system", "Be a baker."),
        ("user", OPENING),
        *zip(["assistant", "user"] * 2, texts, strict=False),
    ]


def test_a_partner_in_gymnasium(server, hred):
    env = gymnasium.make(
        "rejoinder/Dialogue-v0", model=hred, partner="api:m", partner_prompt="Hi.", stop="none"
    )
    env.reset(seed=0)
    env.step(env.action_space.sample())
    assert [request["messages"][0]["content"] for request in server.requests] == ["Hi."]


def test_a_prompt_without_a_partner_to_take_it_is_refused(cli, hred, tmp_path):
    train = ("train", hred, "--reward", "length", "--env", "dialogue", "--out", tmp_path / "out")
    for command in (train, (*train, "--partner", hred), ("simulate", hred), ("simulate", hred, hred)):
        assert "--partner-prompt would do nothing" in cli(*command, "--partner-prompt", "Hi.").err


def test_training_resumes_exactly_after_the_server_fails(server, hred, tmp_path, monkeypatch, cpu_only):
    monkeypatch.setattr("rejoinder.jobs.train.REFERENCES", 20)
    small = {"steps": 4, "prompts": 2, "samples": 2, "turns": 2, "max_tokens": 6, "own_prompts": 0.5}
    settings = TrainSettings(("length", "reuse"), env="dialogue", stop="none", partner="api:m", **small)
    healthy = server.answer
    whole = rejoinder.train(hred, tmp_path / "whole", settings)
    heard = sorted(map(str, server.requests))
    server.requests.clear()
    server.answer = lambda request: healthy(request) if len(server.requests) <= 8 else (400, {})
    with pytest.raises(ServerError, match=r"status 400.*Stopped at step 2\. Repeat the command"):
        rejoinder.train(hred, tmp_path / "parts", settings)
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    del server.requests[8:]
    server.answer = healthy
    assert rejoinder.train(hred, tmp_path / "parts", settings).card.files == whole.card.files
    assert sorted(map(str, server.requests)) == heard


def test_against_the_server_of_transformers(server, hred, tmp_path, monkeypatch):
    pytest.importorskip("fastapi"), pytest.importorskip("uvicorn")
    folder = tiny_llama(tmp_path / "llama")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{port}/v1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = ["-m", "transformers.cli.transformers", "serve", folder, "--host", "127.0.0.1", "--port", port]
    with subprocess.Popen([sys.executable, *map(str, command), "--device", "cpu"]) as process:
        try:
            while process.poll() is None and not listening(port):
                time.sleep(0.1)
            served = ask("Hello.", "Yes?", model=str(folder), temperature=0, max_completion_tokens=5)
            settings = SimulateSettings(turns=2, early_stop=False, partner_prompt="Be brief.")
            (dialogue,) = rejoinder.simulate(hred, f"api:{folder}", settings, openers=["Hello."])
        finally:
            process.kill()
    from transformers import pipeline

    local = pipeline("text-generation", str(folder), do_sample=False, max_new_tokens=5, device="cpu")
    chats = [local([{"role": "user", "content": text}])[0]["generated_text"] for text in ("Hello.", "Yes?")]
    assert served == [chat[-1]["content"].strip() for chat in chats]
    assert dialogue["turns"][2]["text"]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
