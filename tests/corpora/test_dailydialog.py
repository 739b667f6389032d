import hashlib
import io
import json
import logging
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rejoinder.corpora import download
from rejoinder.corpora.loading import load_corpus
from rejoinder.errors import RejoinderError

DIALOGUES = {
    "test": [("Shut the gate .", 3, "directive", 1, "anger"), ("I will .", 4, "commissive", 0, "no_emotion")],
    "train": [
        ("Is it far ?", 2, "question", 0, "no_emotion"),
        ("It ’ s near .", 1, "inform", 4, "happiness"),
    ],
    "validation": [
        ("Who rang ?", 2, "question", 0, "no_emotion"),
        ("Nobody .", 1, "inform", 0, "no_emotion"),
    ],
}


def text_files(split):
    turns = DIALOGUES[split]
    return {
        f"{split}/dialogues_{split}.txt": " ".join(f"{turn[0]} __eou__" for turn in turns) + "\n",
        f"{split}/dialogues_act_{split}.txt": "".join(f"{turn[1]} " for turn in turns) + "\n",
        f"{split}/dialogues_emotion_{split}.txt": "".join(f"{turn[3]} " for turn in turns) + "\n",
    }


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parlai_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for split, turns in DIALOGUES.items():
            dialogue = [{"emotion": turn[4], "act": turn[2], "text": turn[0]} for turn in turns]
            line = json.dumps({"fold": split, "topic": "work", "dialogue": dialogue}).encode()
            entry = tarfile.TarInfo(f"./deep/down/{split[:5]}.json")
            entry.size = len(line)
            archive.addfile(entry, io.BytesIO(line))
    return buffer.getvalue()


def test_every_form_gives_the_same_corpus(save, load, tmp_path):
    zips = {f"{split}.zip": zipped(text_files(split)) for split in DIALOGUES}
    for split in DIALOGUES:
        for folder in ("zips", "both"):
            save(f"{folder}/{split}.zip", zips[f"{split}.zip"])
        for name, content in text_files(split).items():
            save(f"unpacked/{name}", content)
            save(f"both/{name}", content)
    outer = {f"EMNLP_dataset/{name}": content for name, content in zips.items()}
    outer["EMNLP_dataset/dialogues_text.txt"] = "Is it far ? __eou__ It ’ s near . __eou__\n"
    outer["__MACOSX/EMNLP_dataset/._train.zip"] = b"\0\5\26\7"
    save("outer.zip", zipped(outer))
    save("parlai.tar.gz", parlai_archive())
    forms = [load(tmp_path / name) for name in ("zips", "unpacked", "both", "outer.zip", "parlai.tar.gz")]
    assert len({form.corpus.fingerprint for form in forms}) == 1
    assert forms[0].corpus.label_names["act"] == ("inform", "question", "directive", "commissive")
    assert [record["split"] for record in forms[0].records] == ["train", "validation", "test"]
    assert forms[0].records[0]["turns"][1] == {
        "speaker": "B",
        "text": "It's near.",
        "act": "inform",
        "emotion": "happiness",
    }
    assert load(tmp_path / "unpacked/test/dialogues_test.txt").column("act") == [["directive", "commissive"]]


def test_an_unknown_code_is_named_with_its_line(save):
    save("dialogues_act_train.txt", "1 7\n")
    with pytest.raises(RejoinderError, match=r"dialogues_act_train\.txt, line 1: '7' is not an act"):
        load_corpus(save("dialogues_train.txt", "Hi __eou__ Bye __eou__\n"))


@pytest.fixture
def server(monkeypatch):
    body = parlai_archive()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests = 0
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        source = download.DOWNLOADS["dailydialog"]._replace(
            address=f"http://127.0.0.1:{httpd.server_port}",
            files={"dailydialog.tar.gz": f"sha256:{hashlib.sha256(body).hexdigest()}"},
        )
        monkeypatch.setitem(download.DOWNLOADS, "dailydialog", source)
        yield httpd
        httpd.shutdown()


def test_it_is_downloaded_once_with_its_licence(server, caplog, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rejoinder"), "handlers", [caplog.handler])
    first, second = load_corpus("dailydialog"), load_corpus("dailydialog")
    assert server.requests == 1
    assert first.name == "dailydialog" and first.fingerprint == second.fingerprint
    assert "CC BY-NC-SA" in caplog.text
    assert "100%" in capsys.readouterr().err


def test_a_download_with_the_wrong_checksum_is_discarded(server, monkeypatch, corpus_cache):
    monkeypatch.setitem(download.DOWNLOADS["dailydialog"].files, "dailydialog.tar.gz", "sha256:" + "0" * 64)
    with pytest.raises(RejoinderError, match="failed its checksum"):
        load_corpus("dailydialog")
    assert not list((corpus_cache / "downloads").iterdir())


def test_offline_it_says_how_to_pass_a_path(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(RejoinderError, match=r"Could not download.*--corpus path/to"):
        load_corpus("dailydialog")
