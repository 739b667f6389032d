"""Times preparing and reopening a corpus, and preparing ten times as much distinct text.

    python benchmarks/corpus.py path/to/cornell/conversations.jsonl.gz

Each figure comes from a fresh process, imports included, and an empty cache. The larger corpus is ten
copies, each with its alphabet shifted by another step, so that they share neither words nor dialogues.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase

from rejoinder.corpora.files import read_json_lines

LOAD = """
import resource, sys
from rejoinder.corpora.loading import load_corpus
corpus = load_corpus(sys.argv[1])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(corpus.report.read["utterances"], len(corpus.words), peak)
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    utterances: int
    words: int
    peak_bytes: int


def measure(corpus: Path, cache: Path) -> Measurement:
    command = [sys.executable, "-c", LOAD, str(corpus)]
    start = time.perf_counter()
    printed = subprocess.check_output(command, env={**os.environ, "REJOINDER_CACHE": str(cache)})
    return Measurement(time.perf_counter() - start, *map(int, printed.split()))


def write_copies(source: Path, out: Path, copies: int) -> None:
    with out.open("w", encoding="utf-8") as handle:
        for shift in range(copies):
            shifted = "".join(case[shift:] + case[:shift] for case in (ascii_lowercase, ascii_uppercase))
            cipher = str.maketrans(ascii_lowercase + ascii_uppercase, shifted)
            for _, record in read_json_lines(source):
                texts = (turn if isinstance(turn, str) else turn["text"] for turn in record["turns"])
                handle.write(json.dumps({"turns": [text.translate(cipher) for text in texts]}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a dialogue file (.jsonl or .jsonl.gz)")
    parser.add_argument("--copies", type=int, default=10, choices=range(2, 27), metavar="N")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cache, larger = Path(folder, "cache"), Path(folder, "larger.jsonl")
        results = {step: measure(arguments.corpus, cache) for step in ("prepare", "reopen")}
        write_copies(arguments.corpus, larger, arguments.copies)
        results |= {f"{step} {arguments.copies}x": measure(larger, cache) for step in ("prepare", "reopen")}
    print("| Step | Utterances | Distinct tokens | Seconds | Peak memory (MB) |\n|---|---|---|---|---|")
    for step, row in results.items():
        megabytes = row.peak_bytes / 1e6
        print(f"| {step} | {row.utterances:,} | {row.words:,} | {row.seconds:.2f} | {megabytes:,.0f} |")
    ratio = results[f"prepare {arguments.copies}x"].seconds / results["prepare"].seconds
    print(f"\n{arguments.copies} times the text took {ratio:.1f} times as long.")


if __name__ == "__main__":
    main()
