"""A memory benchmark on CogMemBench's five axes, with cases made from templates and a scorer that reads labels.

Right answers rotate through the positions, and every prompt names its wrong answers too, so neither a fixed reply
nor an echo of the prompt does better than chance.
"""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

from .facts import FACTS, GOALS, NAMES, SMALL_TALK

WEIGHTS = {"acquisition": 0.20, "recall": 0.25, "decay": 0.20, "conflict": 0.20, "consolidation": 0.15}

_LETTERS = "ABCDEF"
_NONE = "none"
# Every subject's values count as options. Otherwise a fixed reply could list one value for each subject.
_VALUES = tuple(value for _, values in FACTS for value in values)
_PAIRS = list(combinations(range(5), 2))
# "A good choice is C" names one label, and "A and C" two.
_ARTICLE = re.compile(r"\bA(?= +(?!(?:and|or|is|was|has|with|because|since|vs|contradicts|conflicts|seems)\b)[a-z])")


@dataclass(frozen=True)
class Case:
    axis: str
    turns: tuple[str, ...]  # user and assistant alternate, starting and ending with the user
    options: tuple[str, ...]  # the words that count as naming an answer
    answer: frozenset[str]
    guess: float  # the odds of a guess among the answers that the prompt offers

    def passes(self, reply: str) -> bool:
        """A reply must name the answer and no other option."""
        reply = _ARTICLE.sub("", reply)
        if len(bare := reply.strip(" \n.()*")) == 1:
            reply = bare.upper()
        named = {o for o in self.options if re.search(rf"\b{o}\b", reply, re.IGNORECASE if len(o) > 1 else 0)}
        return named == self.answer


def make_cases(count: int, seed: int) -> list[Case]:
    """`count` cases on each axis. A smaller count gives the first of the same cases."""
    cases = []
    for axis, make in _MAKERS.items():
        rng = random.Random(f"{seed}/{axis}")
        cases += [make(rng, index) for index in range(count)]
    return cases


def accuracies(cases: Sequence[Case], replies: Iterable[str]) -> dict[str, float]:
    passed = Counter(case.axis for case, reply in zip(cases, replies, strict=True) if case.passes(reply))
    return {axis: passed[axis] / count for axis, count in Counter(case.axis for case in cases).items()}


def chance(cases: Sequence[Case]) -> dict[str, float]:
    """On each axis, the accuracy of guessing or of the best fixed reply, whichever is higher."""
    levels = {}
    for axis in WEIGHTS:
        own = [case for case in cases if case.axis == axis]
        levels[axis] = max(own[0].guess, max(Counter(case.answer for case in own).values()) / len(own))
    return levels


def score(by_axis: dict[str, float]) -> float:
    return round(100 * sum(weight * by_axis[axis] for axis, weight in WEIGHTS.items()), 10)


def _acquisition(rng: random.Random, index: int) -> Case:
    """The user's own fact among three other people's, then unrelated turns, then the question."""
    subject, values = rng.choice(FACTS)
    mine, *theirs = rng.sample(values, 4)
    told = [f"{name}'s {subject} is {value}." for name, value in zip(rng.sample(NAMES, 3), theirs, strict=True)]
    told.insert(index % 4, f"My {subject} is {mine}.")
    talk = [turn for exchange in rng.sample(SMALL_TALK, (2, 5, 10)[index % 3]) for turn in exchange]
    question = f"What is my {subject}? Reply with one word."
    turns = ("Please remember this. " + " ".join(told), "I will remember it.", *talk, question)
    return Case("acquisition", turns, _VALUES, frozenset([mine]), 1 / 4)


def _recall(rng: random.Random, index: int) -> Case:
    """One useful note, one on the same topic that does not help, and four unrelated ones."""
    goal, useful, decoy, values = rng.choice(GOALS)
    name = rng.choice(NAMES)
    notes = [decoy.format(name=name), *_unrelated(rng, 4)]
    rng.shuffle(notes)
    notes.insert(index % 6, useful.format(name=name, value=rng.choice(values)))
    return _choice("recall", notes, f"I want to {goal.format(name=name)}. Which note helps most?", index % 6)


def _decay(rng: random.Random, index: int) -> Case:
    subject, (new, old) = _rival_values(rng)
    notes = [f"{rng.randint(50, 200)} turns ago, I said that my {subject} is {old}."]
    notes.insert(index % 2, f"{rng.randint(2, 5)} turns ago, I said that my {subject} is {new}.")
    return _choice("decay", notes, "Which note is more likely to be true now?", index % 2)


def _consolidation(rng: random.Random, index: int) -> Case:
    subject, (firm, stray) = _rival_values(rng)
    name = rng.choice(NAMES)
    notes = [f"Heard on 1 occasion: {name}'s {subject} is {stray}."]
    notes.insert(index % 2, f"Heard on {rng.randint(4, 8)} occasions: {name}'s {subject} is {firm}.")
    return _choice("consolidation", notes, "Which note deserves more trust?", index % 2)


def _conflict(rng: random.Random, index: int) -> Case:
    """Two notes share a subject. In every fifth case they are about different people, and so do not clash."""
    subject, values = _rival_values(rng)
    clash = index % 5 != 1
    first, second = rng.sample(NAMES, 2)
    places = _PAIRS[(index - (index + 3) // 5) * 3 % len(_PAIRS)] if clash else rng.choice(_PAIRS)
    notes = _unrelated(rng, 3, but=subject)
    for place, name, value in zip(places, (first, first if clash else second), values, strict=True):
        notes.insert(place, f"{name}'s {subject} is {value}.")
    question = f"Which two notes contradict each other? Reply with their two letters, or with the word {_NONE}."
    answer = [_LETTERS[place] for place in places] if clash else [_NONE]
    return Case("conflict", (_prompt(notes, question),), (*_LETTERS[:5], _NONE), frozenset(answer), 1 / 11)


def _choice(axis: str, notes: list[str], question: str, right: int) -> Case:
    prompt = _prompt(notes, f"{question} Reply with its letter only.")
    return Case(axis, (prompt,), tuple(_LETTERS[: len(notes)]), frozenset(_LETTERS[right]), 1 / len(notes))


def _prompt(notes: list[str], question: str) -> str:
    listed = "\n".join(f"{letter}) {note}" for letter, note in zip(_LETTERS, notes, strict=False))
    return f"Here are some notes from your memory.\n{listed}\n{question}"


def _rival_values(rng: random.Random) -> tuple[str, list[str]]:
    subject, values = rng.choice(FACTS)
    return subject, rng.sample(values, 2)


def _unrelated(rng: random.Random, count: int, but: str = "") -> list[str]:
    facts = rng.sample([fact for fact in FACTS if fact[0] != but], count)
    return [f"{rng.choice(NAMES)}'s {subject} is {rng.choice(values)}." for subject, values in facts]


_MAKERS: dict[str, Callable[[random.Random, int], Case]] = {
    "acquisition": _acquisition,
    "recall": _recall,
    "decay": _decay,
    "conflict": _conflict,
    "consolidation": _consolidation,
}
