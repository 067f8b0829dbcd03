"""The results in sentences. A radius is rounded down, and the length of an attack up."""

import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._display import format_radius
from smoothjax._explore.attacker import Attack
from smoothjax._explore.subject import Subject, Verdict
from smoothjax._noise.base import Noise
from smoothjax._noise.by_feature import may_have_clean_features
from smoothjax._sampling.question import Reason

_TRACEBACK = "Traceback (most recent call last)"


def format_length(length: float) -> str:
    """Rounds up, so that no attack is shown shorter than it is."""
    return format_radius(-length).removeprefix("-")


def describe_choice(verdict: Verdict) -> str:
    choice = verdict.choice
    noise = verdict.noise
    under = f"{type(noise).__name__} noise with a {noise.scale_field_name} for each feature"
    if np.ndim(noise.scale_as_given) == 0:
        under = f"{type(noise).__name__} noise of {noise.scale_field_name} {noise.scale_as_given!s}"
    elif choice.factor != 1:
        under += f", times {choice.factor:g}"
    return f"Input {choice.index}, under {under}, at alpha {choice.alpha:g}."


def describe_verdict(subject: Subject, verdict: Verdict) -> list[str]:
    """The answer, and the evidence for it."""
    votes = _votes_of(verdict.certificate.count.item(), verdict)
    most = f"The ceiling for so many samples is {_in_unit(verdict.ceiling, verdict)}."
    if verdict.prediction == ABSTAIN:
        why = verdict.reason.name.lower().replace("_", " ")
        return [f"Abstains: {why}.", f"The selected class has {votes}. {most}"]

    radius = _in_unit(verdict.radius, verdict)
    answer = f"Certified as {subject.name(verdict.prediction)} to radius {radius}"
    if may_have_clean_features(verdict.noise):
        answer += ", in the features that get noise"
    label = int(subject.labels[verdict.choice.index])
    if label >= 0 and label != verdict.prediction:
        answer += f". That is wrong: the label is {subject.name(label)}"
    bound = format_radius(verdict.bound, 6)
    return [f"{answer}.", f"{votes} prove a probability above {bound}. {most}"]


def describe_attack(subject: Subject, attack: Attack) -> str:
    if attack.length == 0:
        return "No attack was found, since the gradient is 0 here. That proves nothing."
    length = format_length(attack.length) + _unit(attack.before)
    if attack.was_searched:
        return _describe_search(subject, attack, length)
    opening = f"After an attack of length {length}"
    if attack.before.prediction != ABSTAIN:
        opening += f", {'inside' if attack.is_covered else 'outside'} the certified region"
    return f"{opening}, {_outcome(subject, attack)}"


def _outcome(subject: Subject, attack: Attack) -> str:
    before = attack.before
    after = attack.after
    if after.reason not in (Reason.CERTIFIED, Reason.TOO_FEW_VOTES):
        return "the model gives no valid output. That is not a changed answer."
    if attack.answer == ABSTAIN:
        votes = _votes_of(after.votes[before.leader], after)
        sentence = (
            f"there are too few votes to tell the answer: {subject.name(before.leader)} has "
            f"{votes}. That is not a changed answer."
        )
        if attack.is_covered:
            return f"{sentence} The certificate still holds, and more samples would show it."
        return f"{sentence} More samples may tell."

    name = subject.name(attack.answer)
    votes = _votes_of(after.votes[attack.answer], after)
    if before.answer == ABSTAIN:
        return f"the answer is {name}, with {votes}. Before it, the votes told no answer."
    if not attack.has_changed_answer:
        return f"the answer holds as {name}, with {votes}."
    return f"the answer changes to {name}, with {votes}.{_contradiction(attack)}"


def _describe_search(subject: Subject, attack: Attack, length: str) -> str:
    before = attack.before
    if not attack.has_changed_answer:
        return (
            f"The search found no attack that changes the answer, up to length {length}. That "
            "proves nothing: only the certified radius is proved."
        )
    votes = _votes_of(attack.after.votes[attack.answer], attack.after)
    found = (
        f"The shortest attack found has length {length}. It changes the answer to "
        f"{subject.name(attack.answer)}, with {votes}."
    )
    if attack.is_covered:
        return found + _contradiction(attack)
    radius = format_radius(before.radius)
    return f"{found} So the true radius is between {radius} and {length}."


def _contradiction(attack: Attack) -> str:
    if not attack.is_covered:
        return ""
    return (
        " So either the certificate or this test is wrong, which each may be with probability "
        "alpha. Lower alpha, or try another key."
    )


def describe_comparison(subject: Subject, first: Verdict, second: Verdict) -> str:
    """One sentence on two models. A larger certificate is no proof of a larger true radius."""
    if first.prediction == second.prediction == ABSTAIN:
        return "Both models abstain."
    if ABSTAIN in (first.prediction, second.prediction):
        return (
            f"Only the {'second' if first.prediction == ABSTAIN else 'first'} model is certified."
        )
    if first.prediction != second.prediction:
        return "The two models are certified as different classes."
    radii = [_in_unit(verdict.radius, verdict) for verdict in (first, second)]
    return (
        f"Both models answer {subject.name(first.prediction)}. The first is certified to "
        f"{radii[0]}, and the second to {radii[1]}."
    )


def caveat(noise: Noise) -> str:
    name = noise.scale_field_name
    return (
        f"Browsing over values of {name} certifies nothing. A radius holds only for the classifier "
        f"with that one {name}, which must be fixed for all inputs before they are certified."
    )


def message_of(error: Exception) -> str:
    """An error's own words. XLA wraps those of a callback in the text of their traceback."""
    text = str(error)
    if _TRACEBACK not in text:
        return text or type(error).__name__
    # The frames are indented. The first line after them has the type and the start of the message.
    lines = text.rpartition(_TRACEBACK)[2].splitlines()[1:]
    start = next((place for place, line in enumerate(lines) if line[:1].strip()), 0)
    return " ".join(lines[start:]).strip()


def _votes_of(count: int, verdict: Verdict) -> str:
    return f"{count:,} of {verdict.choice.num_samples:,} votes"


def _unit(verdict: Verdict) -> str:
    return " sigmas" if verdict.in_sigmas else ""


def _in_unit(radius: float, verdict: Verdict) -> str:
    return format_radius(radius) + _unit(verdict)
