"""The answers that the terminal and the report give: what fits, and the largest and the fastest setting that does."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from ..protocol.status import Status
from ..protocol.task import WORLD_SIZE
from ..results.tables import Results
from ..units import show_bytes
from . import caveats, largest
from .cross_check import cross_check
from .display import HEADERS
from .scopes import scopes_of
from .settings import PEAK, Family, Setting, families

_OF_THE_WHOLE = ("predicted", "emulated", "stopped early")  # the marks that bear on what fits
_MOST_NAMED = 3
_CLOSE_PEAKS, _CLOSE_TIMES = 0.02, 0.2  # a prediction that is further off is said to disagree
_CPU_AGAINST_GPU = (
    "A CPU counts only tensors, and the prediction also a GPU's workspaces and slack, so on a GPU it may yet be right."
)
_ENDINGS: dict[Status | None, str] = {
    Status.OK: "caught an out-of-memory error and went on",
    Status.OOM: "ran out of memory",
    Status.HOST_OOM: "ran out of host memory",
    Status.TIMEOUT: "timed out",
    Status.CRASHED: "crashed",
    Status.ERROR: "raised an error",
    Status.SKIPPED: "skipped",
}


@dataclass
class Answer:
    question: str
    headline: str
    detail: str = ""
    marks: list[str] = field(default_factory=list)
    tone: str = "plain"  # or good, or bad
    caveats: list[str] = field(default_factory=list)


@dataclass
class Answered:
    """The answers for one model, card and source."""

    scope: Family
    answers: list[Answer]


def checked_families(results: Results) -> list[Family]:
    """With each prediction held against the measurements."""
    found = families(results)
    for family in found:
        cross_check(family)
    return found


def with_measurements(own: Results, folder: Results) -> Results:
    """A run's own rows. If they are predicted, also what earlier runs measured in its folder, to check them against."""
    if "predicted" not in own.trials["source"]:
        return own
    is_evidence = (pl.col("source") == "measured") & pl.col("task").is_in(own.trials["task"].unique().to_list())
    trials = pl.concat([own.trials, folder.without_outdated().trials.filter(is_evidence)])
    return replace(own, tables=own.tables | {"trials": trials})


def answers_by_scope(family: Family) -> list[Answered]:
    """Where several have only searches, the table of searches says the same, and more briefly."""
    scopes = scopes_of(family)
    searched = [scope for scope in scopes if all(setting.probe for setting in scope.settings)]
    left_to_table = {id(scope) for scope in searched if len(searched) > 1 and not _disagreements(scope)}
    return [Answered(scope, found) for scope in scopes if id(scope) not in left_to_table and (found := answers(scope))]


def answers(scope: Family) -> list[Answer]:
    found = (ask(scope) for ask in (_disagreements, _fitting, _fewest_gpus, _largest, _fastest))
    return [answer for answer in found if answer]


def ending(setting: Setting) -> str:
    if setting.pruned:
        return "pruned, as larger than one that ran out"
    return "ran out beside another process" if setting.own.neighbour_oom else _ENDINGS[setting.own.status]


def _fitting(scope: Family) -> Answer | None:
    if not (listed := [setting for setting in scope.settings if not setting.probe]):
        return None
    settings = [setting for setting in listed if not setting.overruled_by]
    tried = [setting for setting in settings if setting.pruned or setting.own.status != Status.SKIPPED]
    fitted = [setting for setting in tried if setting.fits]
    sentences = [f"The limit: {scope.room}."] if scope.room else []
    if counts := Counter(ending(setting) for setting in settings if not setting.fits):
        sentences.append("; ".join(f"{count:,} {words}" for words, count in counts.most_common()) + ".")
    if peaks := [peak for setting in fitted if (peak := setting.figure(PEAK)) is not None]:
        sentences.append(f"Peak allocated: {_span(peaks)}.")
    if needs := [need for setting in tried if (need := setting.own.needed_bytes)]:
        sentences.append(f"What ran out would fit in {_span(needs)}.")
    left_out = {
        "that a search tried": len(scope.settings) - len(listed),
        "that the measurements contradict": len(listed) - len(settings),
    }
    if words := " and ".join(f"{count:,} {why}" for why, count in left_out.items() if count):
        sentences.append(f"Not counted: {words}.")
    # A setting that raised an error, or whose memory was not seen, has no verdict on its memory.
    is_verdict = any(setting.limit or setting.too_large for setting in tried) and all(
        setting.too_large or setting.figure(PEAK) is not None for setting in tried
    )
    stopped = any(setting.own.stopped_early for setting in tried)
    verb = "ran without failing" if stopped else "ran to the end"
    verb = ("fits" if len(tried) == 1 else "fit") if is_verdict else verb
    noun = "undisputed " * (len(settings) < len(listed)) + ("setting" if len(tried) == 1 else "settings")
    headline = f"{len(fitted):,} of {len(tried):,} {noun} {verb}"
    headline = headline if tried else "Nothing ran" if settings else "See the measurements"
    tone = (
        "good" if len(fitted) == len(tried) > 0 and len(settings) == len(listed) else "bad" if not fitted else "plain"
    )
    marks = list(dict.fromkeys(mark for setting in listed for mark in setting.marks if mark in _OF_THE_WHOLE))
    return Answer("What fits", headline, " ".join(sentences), marks, tone, caveats.on_memory(settings))


def _span(sizes: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(map(show_bytes, (min(sizes), max(sizes)))))


def _candidates(scope: Family) -> list[Setting]:
    """Of a search's probes, only its answer."""
    return [s for s in scope.settings if s.fits and not s.overruled_by and (s.answer_rows or not s.probe)]


def _fewest_gpus(scope: Family) -> Answer | None:
    fitted = [setting for setting in _candidates(scope) if setting.limit]
    if WORLD_SIZE not in scope.keys or not fitted or not all(type(s.values[WORLD_SIZE]) is int for s in fitted):
        return None
    if len({setting.values[WORLD_SIZE] for setting in scope.settings}) < 2:
        return None
    best = min(fitted, key=lambda setting: (setting.values[WORLD_SIZE], setting.figure(PEAK) or math.inf))
    detail = _describe(best, [name for name in scope.keys if name != WORLD_SIZE], _peak(best))
    return about(best, scope, "The fewest GPUs that fit", best.label([WORLD_SIZE]), detail)


def _largest(scope: Family) -> Answer | None:
    if not (fitted := _candidates(scope)) or len(scope.settings) < 2:
        return None
    if not (sizes := [name for name in scope.sizes if len({s.values[name] for s in scope.settings}) > 1]):
        best = max(fitted, key=lambda setting: setting.figure(PEAK) or 0)
        all_alike = {setting.figure(PEAK) for setting in scope.settings if setting.ok or setting.too_large} == {
            best.figure(PEAK)
        }
        if not best.figure(PEAK) or all_alike or all(setting.probe for setting in fitted):
            return None
        return about(best, scope, "The highest peak that fits", best.show(PEAK), _describe(best, scope.keys))
    best, *others = largest.unbeaten(fitted, sizes)
    sentences = [_describe(best, [name for name in scope.keys if name not in sizes], _peak(best))]
    if (equals := sum(setting.size(sizes) == best.size(sizes) for setting in fitted)) > 1 and best.figure(PEAK):
        sentences.append(f"Of {equals:,} that fit at this size, it needs the most memory.")
    if others:
        tokens = largest.tokens_in(best, sizes)
        why = f"no batch holds more tokens ({tokens:,})" if tokens else "this one needs the most memory"
        sentences.append(f"None is largest in every size, but {why}.")
        sentences.append(f"These fit too: {_some([other.label(sizes) for other in others])}.")
    larger = [s for s in scope.settings if s.size(sizes) != best.size(sizes) and s.is_at_least(best, sizes)]
    answer = about(best, scope, "The largest that fits", best.label(sizes), " ".join(filter(None, sentences)))
    if disputed := [setting for setting in larger if setting.overruled_by]:
        answer.caveats.insert(0, f"The larger {disputed[-1].label(scope.keys)} {contradiction(disputed[-1], scope)}.")
    if unjudged := [s for s in larger if not (s.fits or s.too_large or s.own.status == Status.SKIPPED)]:
        answer.caveats.append(f"A larger one may fit: {unjudged[0].label(scope.keys)} {ending(unjudged[0])}.")
    elif not any(setting.too_large or setting.overruled_by for setting in scope.settings) and not larger:
        answer.caveats.append("Nothing ran out of memory, so a larger one may fit.")
    return answer


def _fastest(scope: Family) -> Answer | None:
    speed, candidates = scope.speed, _candidates(scope)
    if not speed or all(setting.probe for setting in candidates) or not (timed := scope.rankable(candidates)):
        return None
    best = (min if speed == "step_s" else max)(timed, key=lambda setting: setting.values[speed])
    question = "The shortest step" if speed == "step_s" and scope.axes else "The fastest that fits"
    question = "Speed" if len(scope.settings) == 1 else question
    answer = about(best, scope, question, speed_of(best, speed), _describe(best, scope.keys, _peak(best)))
    answer.caveats += caveats.on_time(best)
    return answer


def _disagreements(scope: Family) -> Answer | None:
    overruled = [setting for setting in scope.settings if setting.overruled_by]
    pairs = [(setting, twin) for setting in scope.settings if (twin := setting.measured_as)]
    differences = list(_differences(scope, pairs))
    if not overruled and not differences:
        return None
    labels: dict[str, list[str]] = {}
    for setting in overruled:
        labels.setdefault(contradiction(setting, scope), []).append(setting.label(scope.keys) or "this setting")
    sentences = [f"What {how}: {_some(which)}." for how, which in list(labels.items())[:_MOST_NAMED]]
    count = f"{len(overruled):,} {'verdict differs' if len(overruled) == 1 else 'verdicts differ'}"
    detail = " ".join([*sentences, *differences, "The measurement stands."])
    question = "Where prediction and measurement disagree"
    headline, tone = (count, "bad") if overruled else ("The figures differ", "plain")
    by_cpu = any(setting.overruled_by and setting.overruled_by.own.device == "cpu" for setting in overruled)
    return Answer(question, headline, detail, tone=tone, caveats=[_CPU_AGAINST_GPU] * by_cpu)


def _differences(scope: Family, pairs: list[tuple[Setting, Setting]]) -> Iterator[str]:
    """The worst of each figure, where the measurement is of the same thing: on a GPU, and for a time on that card."""
    on_gpu = [(own, twin) for own, twin in pairs if twin.own.device == "cuda"]
    alone = [(own, twin) for own, twin in pairs if _times_compare(own, twin)]
    for name, word, close, among in ((PEAK, "peak", _CLOSE_PEAKS, on_gpu), ("step_s", "step", _CLOSE_TIMES, alone)):
        errors = [(a / b - 1, own, twin) for own, twin in among if (a := own.figure(name)) and (b := twin.figure(name))]
        if errors and abs((worst := max(errors, key=lambda each: abs(each[0])))[0]) > close:
            error, own, twin = worst
            place = f" at {label}" if (label := own.label(scope.keys)) else ""
            yield f"The {word} is off by up to {error:+.0%}: {own.show(name)}{place}, and {twin.show(name)} measured."


def _times_compare(predicted: Setting, measured: Setting) -> bool:
    """Whether the measurement's time is that of the predicted card itself, and of the whole job alone on it."""
    own = measured.own
    stand_ins = measured.emulated or own.shared or own.peers_emulated
    return own.device == "cuda" and bool(predicted.values.get("card")) and not stand_ins


def contradiction(setting: Setting, scope: Family) -> str:
    """How the measurement that overrules this prediction went."""
    measured = setting.overruled_by
    assert measured
    at = "" if measured.size(scope.sizes) == setting.size(scope.sizes) else f" at {measured.label(scope.sizes)}"
    if not measured.has_limit_of(setting):
        at += f" with {'more' if setting.fits else 'less'} memory"
    verdicts = ("to fit", "did not") if setting.fits else ("not to fit", "did")
    return f"was predicted {verdicts[0]}, and {verdicts[1]} when measured{at}{_on(measured)}"


def about(setting: Setting, scope: Family, question: str, headline: str, detail: str) -> Answer:
    """An answer that rests on one setting, with that setting's marks and the doubts on its memory."""
    return Answer(question, headline, detail, setting.marks, caveats=doubts_on_memory(setting, scope))


def doubts_on_memory(setting: Setting, scope: Family) -> list[str]:
    """For a prediction, what a measurement says of it comes first."""
    doubts = caveats.on_memory([setting])
    if setting.overruled_by:
        doubts.insert(0, f"It {contradiction(setting, scope)}.")
    elif (twin := setting.measured_as) and twin.fits and twin.own.device == "cpu":
        doubts.insert(0, "It was also measured on a CPU, where it fits too.")
    elif twin and twin.fits:
        speed = scope.speed if _times_compare(setting, twin) else None
        figures = [_peak(twin), speed_of(twin, speed) if speed and twin.figure(speed) else ""]
        doubts.insert(0, f"It was also measured{_on(twin)}, and that stands: {', '.join(filter(None, figures))}.")
    elif twin and twin.own.status != Status.SKIPPED:
        doubts.insert(0, f"When it was measured{_on(twin)}, it {ending(twin)}.")
    return doubts


def _on(measured: Setting) -> str:
    return f" on {measured.own.gpu_name or 'a CPU'}" if measured.own.device else ""


def speed_of(setting: Setting, name: str) -> str:
    return f"{setting.show(name)} {unit_of_speed(name)}"


def unit_of_speed(name: str) -> str:
    return "a step" if name == "step_s" else HEADERS.get(name, name.removesuffix("_per_s").replace("_", " ") + "/s")


def _peak(setting: Setting) -> str:
    return "" if setting.figure(PEAK) is None else f"{setting.show(PEAK)} allocated"


def _describe(setting: Setting, keys: list[str], figures: str = "") -> str:
    label = setting.label(keys)
    text = ": ".join(filter(None, (label and f"With {label}", figures)))
    return f"{text}." if text else ""


def _some(texts: list[str]) -> str:
    more = f"; and {len(texts) - _MOST_NAMED:,} more" if len(texts) > _MOST_NAMED else ""
    return "; ".join(texts[:_MOST_NAMED]) + more
