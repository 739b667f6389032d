import gzip
import io
import json
import shutil
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest

from rejoinder.corpora import archives, files, loading
from rejoinder.corpora.loading import CorpusNotFound, load_corpus
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

CONTENT = "".join(json.dumps({"turns": [f"Number {n}?", "Yes."]}) + "\n" for n in range(20))


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def test_a_moved_corpus_is_mapped_from_the_cache(save, tmp_path, monkeypatch):
    first = load_corpus(save("here/d.jsonl", CONTENT).parent)
    shutil.move(tmp_path / "here", tmp_path / "there")
    monkeypatch.setattr(loading, "read_dialogues", None)
    second = load_corpus(tmp_path / "there")
    assert (second.name, second.fingerprint) == (str((tmp_path / "there").resolve()), first.fingerprint)
    assert isinstance(second.splits["train"].tokens.base, np.memmap)


def test_content_and_settings_both_change_the_result(save):
    first = load_corpus(save("d.jsonl", CONTENT))
    bare = load_corpus(first.name, CorpusSettings(drop_punctuation=True))
    edited = load_corpus(save("d.jsonl", CONTENT.replace("Yes", "Yep")))
    assert "?" not in bare.words and "yep" in edited.words
    assert len({first.fingerprint, bare.fingerprint, edited.fingerprint}) == 3


@pytest.mark.parametrize("name", ["corpus.json", "train.tokens.npy"])
def test_a_damaged_cache_entry_is_rebuilt(save, corpus_cache, name):
    path = save("d.jsonl", CONTENT)
    tokens = load_corpus(path).splits["train"].tokens.tolist()
    (damaged,) = corpus_cache.rglob(name)
    damaged.write_bytes(damaged.read_bytes()[:-20])
    assert load_corpus(path).splits["train"].tokens.tolist() == tokens


def test_loading_works_without_a_usable_cache(save, monkeypatch):
    monkeypatch.setenv("REJOINDER_CACHE", str(save("a-file", "")))
    assert "yes" in load_corpus(save("d.jsonl", CONTENT)).words


def test_processes_share_one_entry_and_import_no_torch(save, corpus_cache):
    code = "import sys; from rejoinder.corpora.loading import load_corpus\n"
    code += "print(load_corpus(sys.argv[1]).fingerprint, 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, save("d.jsonl", CONTENT)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    outputs = {process.communicate()[0].strip() for process in processes}
    assert len([entry for entry in (corpus_cache / "corpora").iterdir() if entry.is_dir()]) == 1
    assert outputs == {f"{load_corpus(command[-1]).fingerprint} False"}


def test_the_starter_corpus_loads_with_acts():
    corpus = load_corpus("starter")
    assert corpus.label_names["act"] == ("inform", "question", "directive", "commissive")
    assert all(split.ids for split in corpus.splits.values())


def test_a_mistyped_name_gets_a_suggestion(save, tmp_path):
    save("talks.jsonl", CONTENT)
    with pytest.raises(CorpusNotFound, match="Did you mean 'dailydialog'"):
        load_corpus("dailydialogue")
    with pytest.raises(CorpusNotFound, match=r"Did you mean .*talks\.jsonl"):
        load_corpus(tmp_path / "talk.jsonl")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "subtitle"}, "Did you mean 'subtitles'"),
        ({"encoding": "klingon"}, "Unknown encoding"),
        ({"encoding": "ascii"}, "line 21: is not ascii text"),
        ({"dialogue_turns": 1}, "at least 2"),
        ({"held_out_share": 0.5}, "between 0 and 0.4"),
    ],
)
def test_bad_settings(save, settings, message):
    with pytest.raises(RejoinderError, match=message):
        load_corpus(save("d.jsonl", CONTENT + '{"turns": ["é", "è"]}'), CorpusSettings(**settings))


def test_format_and_encoding_override_recognition(read):
    loaded = read("a.csv", "Да\nНет\n".encode("cp866"), format="text", encoding="cp866")
    assert loaded.texts == [["да", "нет"]]


def test_other_files_in_a_folder_are_reported(save, load):
    for name in ("poster.png", "README.txt", "config.json", ".hidden.txt"):
        save(f"c/{name}", "{}\nnot dialogue\n")
    loaded = load(save("c/d.jsonl", CONTENT).parent)
    assert (len(loaded.texts), loaded.noted("skipped", "files")) == (20, 3)


def test_a_readme_is_skipped_without_a_notice(save, load, caplog):
    caplog.set_level("INFO", "rejoinder")
    save("c/readme.txt", "About this corpus\n")
    load(folder := save("c/d.jsonl", CONTENT).parent)
    assert "Skipped" not in caplog.text
    save("c/license-talks.jsonl", CONTENT)
    load(folder)
    assert "Skipped while reading the corpus: files: 1." in caplog.text


def test_archive_members_are_never_written_by_name(tmp_path, load):
    with tarfile.open(tmp_path / "c.tgz", "w:gz") as archive:
        entry, link = tarfile.TarInfo(str(tmp_path / "out.jsonl")), tarfile.TarInfo("link.jsonl")
        entry.size, link.type, link.linkname = len(CONTENT), tarfile.SYMTYPE, "../other.jsonl"
        archive.addfile(entry, io.BytesIO(CONTENT.encode()))
        archive.addfile(link)
    loaded = load(tmp_path / "c.tgz")
    assert (len(loaded.texts), loaded.noted("skipped", "files", "link")) == (20, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["c.tgz"]


@pytest.mark.parametrize(
    ("module", "limit", "name", "content"),
    [
        (files, "MAX_FILE_BYTES", "d.jsonl.gz", gzip.compress(CONTENT.encode())),
        (files, "MAX_FILE_BYTES", "d.zip", zipped("d.jsonl", CONTENT)),
        (archives, "MAX_UNPACKED_BYTES", "d.zip", zipped("d.jsonl", CONTENT)),
        (archives, "MAX_MEMBERS", "d.zip", zipped("e.zip", zipped("d.jsonl", CONTENT))),
        (archives, "MAX_NESTING", "d.zip", zipped("e.zip", zipped("d.jsonl", CONTENT))),
    ],
    ids=["gzip", "member", "total", "members", "nesting"],
)
def test_limits(save, monkeypatch, module, limit, name, content):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(RejoinderError, match="limit of 1"):
        load_corpus(save(name, content))


@pytest.mark.parametrize("name", ["d.zip", "d.tar.gz", "d.jsonl.gz", "d.xlsx", "d.xls", "d.bin"])
def test_damaged_and_binary_files_are_named(save, name):
    with pytest.raises(RejoinderError, match=name):
        load_corpus(save(name, gzip.compress(CONTENT.encode(), mtime=0)[:60]))


def test_a_path_may_start_at_home(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = save("d.jsonl", CONTENT)
    assert load_corpus("~/d.jsonl").files == (path,)
    assert files.read_lines("~/d.jsonl") == CONTENT.splitlines()
