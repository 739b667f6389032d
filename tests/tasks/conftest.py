import pytest

import rejoinder

BRIEF = {"width": 32, "layers": 1, "feedforward": 32, "steps": 60, "batch_tokens": 300}


@pytest.fixture(scope="session")
def negotiation_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "negotiation"
    changes = {
        f"{stage}.{key}": value for stage in ("pretrained", "stranger") for key, value in BRIEF.items()
    }
    changes |= {"tuned.steps": 3, "tuned.prompts": 4, "tuned.on_collapse": "continue", "evaluate.games": 30}
    rejoinder.run("negotiation", out=out, changes=changes, seed=3, max_tokens=12)
    return out


@pytest.fixture(scope="session")
def bargainer(negotiation_run):
    return negotiation_run / "pretrained"
