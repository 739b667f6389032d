import pytest
from hypothesis import given
from hypothesis import strategies as st

from rejoinder import RejoinderError
from rejoinder.evaluation.ranking import has_a_winner, measuring, objectives, ranked, ranking_rows
from rejoinder.experiments.sweep_grid import points, read_axes
from rejoinder.settings.sweep import SweepSettings
from rejoinder.settings.train import TrainSettings

KEYS = ["control_any", "perplexity"]


def mixture(name, *trials):
    """A trial is its figures, or what became of it."""
    records = [
        {"status": t}
        if isinstance(t, str)
        else {"status": "finished", "figures": dict(zip(KEYS, t, strict=True))}
        for t in trials
    ]
    return {"name": name, "trials": records}


def test_the_grid_holds_every_mixture_but_the_empty_one():
    grid = points(read_axes(["length(target=12)=0,0.5, 0.50", "length(target=3)=[0, -2]", "reuse=0"]))
    assert [point.trial(7) for point in grid] == [
        "length=0,length-2=-2,seed=7",
        "length=0.5,length-2=0,seed=7",
        "length=0.5,length-2=-2,seed=7",
    ]
    assert grid[1].reward == ("length(target=12)=0.5", "length(target=3)=0", "reuse=0")


def test_options_are_not_taken_for_weights():
    (point,) = points(read_axes(["length(target=12, standardise=true)", "reuse"]))
    assert point.reward == ("length(target=12, standardise=true)=1", "reuse=1")


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["length=1,x"], "length=x"),
        (["length=1,nan"], "finite"),
        (["length=1,,2"], "finite"),
        (["lenght=1,2"], "Did you mean 'length'"),
        (["length=0"], "other than 0"),
        ([], "at least one --reward"),
        (["length=1,2,3,4"] * 5, "1,024 mixtures"),
    ],
)
def test_bad_grids_are_refused(specs, message):
    with pytest.raises(RejoinderError, match=message):
        points(read_axes(specs))


def test_ranking_averages_seeds_and_knows_which_way_is_better():
    order = ranked(
        [
            mixture("beaten", (0.5, 40), (0.5, 40)),
            mixture("one bad seed", (1.0, 1), "collapsed"),
            mixture("fluent", (0.4, 20), (0.4, 20)),
            mixture("balanced", (0.7, 22), (0.9, 28)),
            mixture("obedient", (0.9, 50), (0.9, 50)),
        ],
        KEYS,
    )
    assert [(m["name"], m["mean_rank"], m["front"]) for m in order] == [
        ("balanced", 2.0, True),
        ("obedient", 2.5, True),
        ("fluent", 2.5, True),
        ("beaten", 3.0, False),
        ("one bad seed", None, False),
    ]
    assert order[0]["figures"]["perplexity"] == {"mean": 25, "low": 22, "high": 28, "interval": None}


@pytest.mark.parametrize(("interval", "won"), [([24, 29], False), ([20, 27], True), ([40, 50], False)])
def test_a_mixture_wins_only_if_its_interval_clears_the_starting_models(interval, won):
    trial = {
        "status": "finished",
        "figures": {"perplexity": sum(interval) / 2},
        "intervals": {"perplexity": interval},
    }
    results = {
        "rank_by": ["perplexity"],
        "start": {"perplexity": 30},
        "start_intervals": {"perplexity": [28, 32]},
    }
    results["mixtures"] = ranked([{"weights": {"length": 1}, "trials": [trial]}], ["perplexity"])
    assert has_a_winner(results) == won == ("chosen" in ranking_rows(results)[2][0])


def test_a_reward_can_be_ranked_by():
    asked = ("length(target=3)", "reuse", "length")
    assert objectives(asked, "token", False) == ["reward/length", "reuse", "reward/length-2"]
    assert measuring(["reward/length"], SweepSettings(rank_by=asked), TrainSettings()).reward == (
        "length(target=3)",
        "length",
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=8))
def test_nothing_beats_the_first_mixture_outright(figures):
    first = ranked([mixture(pair, pair) for pair in figures], KEYS)[0]
    control, perplexity = first["name"]
    assert first["front"]
    assert all(pair == first["name"] for pair in figures if pair[0] >= control and pair[1] <= perplexity)


@pytest.mark.parametrize(
    ("keys", "measure", "beam"),
    [
        (["perplexity"], "perplexity", 1),
        (objectives((), "token", True), "replies", 1),
        (objectives((), "dialogue", False), "dialogues", 1),
        (["bleu_beam", "reuse"], "all", 5),
    ],
)
def test_only_what_is_ranked_is_measured_and_only_on_validation(keys, measure, beam):
    settings = measuring(keys, SweepSettings(), TrainSettings())
    assert (settings.split, settings.measure, settings.beam) == ("validation", measure, beam)
