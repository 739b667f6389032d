"""Mixtures for a stored model, with the corpus and the helper models that their rewards need."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rejoinder.agents.decoding import generate
from rejoinder.corpora.context import ABSENT
from rejoinder.envs.game_env import Scenarios
from rejoinder.envs.prompts import Prompts
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Resources
from rejoinder.rewards.catalogue import is_built_in, parse_term
from rejoinder.rewards.frozen import Frozen
from rejoinder.rewards.mixture import Mixture, Term
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import SAMPLE
from rejoinder.storage.helper_cache import HelperCache
from rejoinder.storage.helpers import CLASSIFIERS, backward_model, classifier
from rejoinder.storage.provenance import ModelCorpus

CALIBRATION = 512


def check_terms(terms: Sequence[Term], source: ModelCorpus, in_task: bool = False) -> None:
    """Refuses a reward that cannot work here, before anything is trained for the others."""
    for term in (term for term in terms if "task" in term.reward.needs and not in_task):
        raise RejoinderError(f"The reward {term.name} is paid at the end of a game, in training with --task.")
    for term in (term for term in terms if "labels" in term.reward.needs):
        if not source.model.labels:
            raise RejoinderError(
                f"The reward {term.name} needs a model that takes labels, and {source.model.directory} takes "
                "none. Pretrain with --policy ncm on a labelled corpus."
            )
        if source.given is not None and (source.data.split("train").labels == ABSENT).all():
            raise RejoinderError(
                f"The reward {term.name} needs the model's labels, which {source.origin.name} lacks."
            )


def build_mixture(
    terms: Sequence[Term],
    source: ModelCorpus,
    cache: HelperCache | None = None,
    forward: Frozen | None = None,
    floor: bool = False,
    prompts: Prompts | None = None,
) -> Mixture:
    """`forward` is the model's supervised policy, if the caller has it already. With `floor`, unbounded terms
    are tried out, on `prompts` or else the corpus, so that the mixture knows how low it can go."""
    check_terms(terms, source, isinstance(prompts, Scenarios))
    model, needs = source.model, {need for term in terms for need in term.reward.needs}
    cache, frozen = cache or HelperCache([model.directory]), {}
    if "forward" in needs:
        frozen["forward"] = forward or Frozen(model.supervised(), model.words)
    if "backward" in needs:
        frozen["backward"] = Frozen(backward_model(source, cache))
    resources = Resources(
        model.words,
        (source.recorded if source.given is None else source.origin).median_words,
        source.data.split("train").in_ids_of(model.words) if "corpus" in needs else None,
        frozen,
        {name: classifier(name, source, cache) for name in CLASSIFIERS if name in needs},
    )
    mixture = Mixture(terms, resources, model.vocabulary)
    if any(term.standardise for term in terms) or (floor and not mixture.bounded):
        random = random_for("calibration")
        if prompts is None:
            train = source.data.split("train")
            context = train.context(train.draw(train.replies, CALIBRATION, random))
        else:
            context = prompts.draw(CALIBRATION, random).context
        mixture.calibrate(context, generate(model.policy, context, SAMPLE, random))
    return mixture


def stored_mixture(source: ModelCorpus) -> tuple[Mixture, list[str]]:
    """The rewards that the model was tuned on, and the names of those that cannot be had for nothing.

    Looking at a stored model must not import a plug-in or open a file that it names, nor start a download or
    the training of a helper model.
    """
    job, cache = source.model.card.job, HelperCache([source.model.directory], trains=False)
    names, standardise, terms = list(job.get("terms", {})), job["settings"].get("standardise", False), []
    for name, spec in zip(names, job["settings"].get("reward", ()), strict=False):
        with suppress(RejoinderError):
            if is_built_in(spec):
                term = parse_term(spec)
                term = replace(term, name=name, standardise=standardise or term.standardise)
                terms += (
                    [term]
                    if source.is_here or not (term.standardise or "corpus" in term.reward.needs)
                    else []
                )

    def attempt(chosen: list[Term]) -> Mixture | None:
        with suppress(RejoinderError):
            return build_mixture(chosen, source, cache)
        return None

    # Usually all is here. Only if it is not are the terms tried one by one.
    mixture = attempt(terms) or build_mixture([term for term in terms if attempt([term])], source, cache)
    return mixture, [name for name in names if name not in {term.name for term in mixture.terms}]
