import shutil
from argparse import Namespace

import pytest

import rejoinder
from benchmarks import scaling


@pytest.mark.parametrize("job", ["supervised", "policy-gradient", "adversarial"])
def test_each_job_runs_with_the_batch_of_two_ranks(job, ncm, tmp_path):
    shutil.copytree(ncm, tmp_path / "model")
    corpus = rejoinder.load_model(ncm, "cpu").card.corpus.name
    options = Namespace(folder=tmp_path, corpus=corpus, size="tiny", batch=1, scale=2)
    scaling.run_job(job, tmp_path / "out", options, steps=1)
    settings = rejoinder.load_model(tmp_path / "out", "cpu").card.job["settings"]
    if job == "supervised":
        assert settings["batch_tokens"] == 2 * scaling.SIZES["tiny"]["batch_tokens"]
    else:
        assert settings["prompts"] == 2 * rejoinder.TrainSettings().prompts
