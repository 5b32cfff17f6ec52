"""Compares two runs point by point: status, memory, time, and the answers of searches."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..protocol.cards import NEIGHBOUR_BYTES, GpuSpec, is_really, known_card
from ..protocol.columns import VERSIONS
from ..protocol.status import Status
from ..results.tables import Results
from . import noise
from .display import show_value
from .pairing import Pair, Pairing, Row, hardware, pair_up

MEMORY = ("peak_allocated_bytes", "peak_reserved_bytes", "load_peak_bytes")
_TIME_TOLERANCE = 0.1
# The most pressing first. A prediction is only `exact` or `differs`: its error is no regression.
# An `estimate` is a predicted time that is shown and not judged, so it never decides a point's verdict.
VERDICTS = ("regression", "unsure", "differs", "missing", "added", "better", "same", "exact", "estimate")


@dataclass
class Finding:
    """One figure of one point. `change` and `noise` are shares: 0.1 is 10%."""

    pair: Pair
    metric: str
    base: Any
    new: Any
    verdict: str
    change: float | None = None
    noise: float | None = None
    base_trials: int = 0
    new_trials: int = 0
    note: str | None = None


@dataclass
class Comparison:
    findings: list[Finding]
    notes: list[str]
    paired: int
    of_prediction: bool  # one side is predicted and the other measured, so `change` is the prediction's error

    @property
    def failed(self) -> bool:
        return not self.paired or any(finding.verdict == "regression" for finding in self.findings)


def compare(
    base: Results, new: Results, memory_tolerance: float, time_tolerance: float | None, same_folder: bool = False
) -> Comparison:
    """Without a `time_tolerance`, measured times get the usual one, and predicted times are not judged."""
    pairing = pair_up(base, new, same_folder)
    points, searches = ([pair for pair in pairs if pair.whole] for pairs in (pairing.points, pairing.searches))
    findings = [finding for pair in points for finding in (_status(pair), *_memory(pair, memory_tolerance))]
    findings += [_searched(pair, memory_tolerance) for pair in searches]
    if of_prediction := len(set(pairing.sources)) > 1:
        findings = [_as_error(finding, pairing.sources.index("predicted")) for finding in findings]
    if of_prediction:
        timed, advice = _time_errors(points, pairing.sources.index("predicted"))
    elif pairing.sources[0] == "predicted":
        timed, advice = _predicted_times(points, time_tolerance)
    else:
        timed, advice = judge_times(points, _TIME_TOLERANCE if time_tolerance is None else time_tolerance)
    lone = [_lone(pair) for pair in (*pairing.points, *pairing.searches) if not pair.whole]
    notes = [*pairing.notes, *(_differences(points, of_prediction) if points else _why_no_pairs(pairing)), *advice]
    order = {id(pair): index for index, pair in enumerate((*pairing.points, *pairing.searches))}
    findings = sorted([*findings, *timed, *lone], key=lambda finding: order[id(finding.pair)])
    return Comparison(findings, notes, len(points) + len(searches), of_prediction)


def _ending(row: Row) -> str:
    """The status. A task that caught an OOM went on with some smaller job, so its figures are not compared."""
    return "caught oom" if row["status"] == Status.OK and row["caught_ooms"] else str(row["status"])


def _statuses(rows: list[Row]) -> str | None:
    counts = Counter(map(_ending, rows))
    return ", ".join(f"{n} {status}" if len(counts) > 1 else status for status, n in sorted(counts.items())) or None


def _status(pair: Pair) -> Finding:
    old, new = (set(map(_ending, rows)) for rows in (pair.base, pair.new))
    # All repeats ok, some, or none.
    was, now = ((Status.OK in seen) + (seen == {Status.OK}) for seen in (old, new))
    verdict = "regression" if now < was else "better" if now > was else "same" if old == new else "differs"
    crowded = any(row["neighbour_oom"] for row in (*pair.base, *pair.new))
    note = "other processes held memory on the card" if crowded else None
    if crowded and verdict != "same" and not _differs_without_neighbours(pair):
        verdict = "unsure"
    counts = len(pair.base), len(pair.new)
    return Finding(pair, "status", _statuses(pair.base), _statuses(pair.new), verdict, None, None, *counts, note)


def _differs_without_neighbours(pair: Pair) -> bool:
    old, new = ({_ending(row) for row in rows if not row["neighbour_oom"]} for rows in (pair.base, pair.new))
    return bool(old and new) and old != new


def _lone(pair: Pair) -> Finding:
    verdict, counts = "missing" if pair.base else "added", (len(pair.base), len(pair.new))
    if "searched" in pair.params and "limited_by" in (pair.base or pair.new)[0]:
        seeks = _seeks(pair)
        old, new = (rows[0][seeks] if rows else None for rows in (pair.base, pair.new))
        return Finding(pair, seeks, old, new, verdict, None, None, *counts)
    return Finding(pair, "status", _statuses(pair.base), _statuses(pair.new), verdict, None, None, *counts)


def _ok(pair: Pair) -> tuple[list[Row], list[Row]]:
    old, new = ([row for row in rows if _ending(row) == Status.OK] for rows in (pair.base, pair.new))
    return (old, new) if old and new else ([], [])


def _share(old: float | None, new: float | None) -> float | None:
    if old is None or new is None:
        return None
    return (new - old) / old if old else None if new else 0.0


def _memory(pair: Pair, tolerance: float) -> Iterator[Finding]:
    """Allocators are deterministic, so there is no noise to allow for. Of repeats, the highest counts."""
    sides = _ok(pair)
    for name in MEMORY:
        olds, news = ([row[name] for row in rows if row[name] is not None] for rows in sides)
        if not olds and not news:
            continue
        old, new = max(olds, default=None), max(news, default=None)
        found = Finding(pair, name, old, new, "same", _share(old, new), None, len(olds), len(news))
        if old is None or new is None:
            found.verdict, found.note = "unsure", "only one side has this figure"
        elif {rows[0]["device"] for rows in sides} == {"cpu", "cuda"}:
            found.verdict, found.note = "unsure", "a CPU's memory is not a GPU's"
        elif abs(new - old) > tolerance * old:
            found.verdict = "regression" if new > old else "better"
        yield found


def _seeks(search: Pair) -> str:
    return str((search.base or search.new)[0]["seeks"])


def _searched(pair: Pair, tolerance: float) -> Finding:
    return _smallest(pair) if _seeks(pair) == "smallest" else _largest(pair, tolerance)


def _smallest(pair: Pair) -> Finding:
    """One more GPU is a regression, however many there were."""
    old, new = (max(row["smallest"] or math.inf for row in rows) for rows in (pair.base, pair.new))
    values = [None if math.isinf(value) else value for value in (old, new)]
    verdict = "regression" if new > old else "better" if new < old else "same"
    found = Finding(pair, "smallest", values[0], values[1], verdict, _share(*values), None, 1, 1)
    if old != new and {row["limited_by"] for row in (pair.new if new > old else pair.base)} <= {"min"}:
        found.verdict, found.note = "unsure", "the higher search ended at its min, not at the memory"
    return found


def _largest(pair: Pair, tolerance: float) -> Finding:
    old, new = (min(row["largest"] or 0 for row in rows) for rows in (pair.base, pair.new))
    found = Finding(pair, "largest", old or None, new or None, "same", _share(old, new), None, 1, 1)
    limits = {row["limited_by"] for row in (pair.new if new < old else pair.base)}
    if abs(new - old) > tolerance * old:
        found.verdict = "regression" if new < old else "better"
        if limits <= {"max", "model"}:
            found.verdict, found.note = "unsure", "the lower search ended at its max, not at the memory"
        elif "error" in limits and new > old:
            found.verdict, found.note = "unsure", "the lower search ended in an error, not at the memory"
    return found


def _as_error(finding: Finding, predicted: int) -> Finding:
    guess, truth = (finding.base, finding.new) if predicted == 0 else (finding.new, finding.base)
    if finding.verdict != "unsure":
        finding.verdict = "exact" if guess == truth else "differs"
    finding.change = None if finding.metric == "status" else _share(truth, guess)
    return finding


def _had_neighbour(row: Row) -> bool:
    """Nothing shows whether the other program was computing, so the time may or may not be the trial's alone."""
    return (row.get("neighbour_bytes") or 0) > NEIGHBOUR_BYTES


def judge_times(points: list[Pair], tolerance: float) -> tuple[list[Finding], list[str]]:
    """The findings on step time, and advice if the runs are too noisy to show a slowdown of the tolerance's size."""
    findings: list[Finding] = []
    judged: list[tuple[Finding, noise.Times]] = []
    for pair in points:
        timed = [[row for row in rows if row["step_s"]] for rows in _ok(pair)]
        if not any(timed):
            continue
        alone = [[row for row in rows if not row["shared"] and not _had_neighbour(row)] for rows in timed]
        old, new = ([row["step_s"] for row in rows] for rows in alone)
        centres = [noise.centre(times) if times else None for times in (old, new)]
        found = Finding(pair, "step_s", centres[0], centres[1], "unsure", _share(*centres), None, len(old), len(new))
        findings.append(found)
        rows = [*alone[0], *alone[1]]
        if not all(timed):
            found.note = "only one side has this figure"
        elif not all(alone):
            shared = any(row["shared"] for side in timed for row in side)
            found.note = "the device was shared" if shared else "another program was on the card"
        elif len({hardware(row) for row in rows}) > 1:
            found.note = "the hardware differs"
        elif len({row["cpu_threads"] for row in rows if row["device"] == "cpu"}) > 1:
            found.note = "the number of CPU threads differs"
        else:
            found.note = "a card was throttled" if any(row["throttled"] for row in rows) else None
            judged.append((found, noise.Times(old, new, max(row["step_spread"] or 0 for row in rows))))
    margins = noise.margins([times for _, times in judged])
    for (found, _), margin in zip(judged, margins, strict=True):
        found.noise, ratio = margin, found.new / found.base
        if ratio > 1 + tolerance and ratio <= 1 + margin:
            found.note = "slower, but within the noise"
        elif ratio > 1 + tolerance:
            found.verdict = "regression"
        else:
            found.verdict = "better" if 1 / ratio > 1 + max(tolerance, margin) else "same"
    advice = []
    if blind := [margin for margin in margins if margin > 1.5 * tolerance]:
        assumed = f"With no repeats, the noise between processes is taken as {noise.ASSUMED_NOISE:.0%}. "
        advice.append(
            f"{'' if any(times.freedom for _, times in judged) else assumed}At {len(blind):,} of {len(margins):,} "
            f"points it cannot tell a slowdown of up to {max(blind):.0%} from noise; more repeats in both runs, such "
            "as repeat=1,2,3, narrow that."
        )
    return findings, advice


def _time_findings(points: list[Pair]) -> Iterator[Finding]:
    """For each point that has a time on both sides."""
    for pair in points:
        old, new = ([row["step_s"] for row in rows if row["step_s"]] for rows in _ok(pair))
        if old and new:
            was, now = noise.centre(old), noise.centre(new)
            yield Finding(pair, "step_s", was, now, "estimate", _share(was, now), None, len(old), len(new))


def _predicted_times(points: list[Pair], tolerance: float | None) -> tuple[list[Finding], list[str]]:
    """Two predictions of one job are equal, so there is no noise to allow for."""
    findings = list(_time_findings(points))
    if tolerance is None:
        moved = any(found.change for found in findings)
        return findings, ["The times are predicted, and are judged only with --time-tolerance."] * moved
    for found in findings:
        ratio = found.new / found.base
        found.verdict = "regression" if ratio > 1 + tolerance else "better" if 1 / ratio > 1 + tolerance else "same"
        found.note = "predicted"
    return findings, ["The times are predicted."] * bool(findings)


def _time_errors(points: list[Pair], predicted: int) -> tuple[list[Finding], list[str]]:
    findings, reasons = [], Counter[str]()
    for found in _time_findings(points):
        guesses, truths = _ok(found.pair)[:: -1 if predicted else 1]
        if why := next(filter(None, (_why_no_yardstick(row, guesses[0]) for row in truths)), None):
            reasons[why] += 1
        else:
            found.change = _share(*(found.new, found.base)[:: -1 if predicted else 1])
            findings.append(found)
    return findings, [f"Times are not compared at {n:,} of the points: {why}." for why, n in reasons.items()]


def _why_no_yardstick(measured: Row, predicted: Row) -> str | None:
    card = GpuSpec.of(predicted.get("card")).timed_as
    if known_card(measured["gpu_name"], measured["gpu_total_bytes"]) != card:
        return f"they were measured on {measured['gpu_name'] or 'a CPU'}, and predicted for {card}"
    if measured["peers_emulated"]:
        return "those measured leave out communication"
    return "the device was shared" if measured["shared"] or _had_neighbour(measured) else None


def _listed(rows: Iterable[Row], name: str) -> str:
    values = sorted({show_value(name, row[name]) for row in rows if row[name] is not None})
    return ", ".join(values[:6]) + (", ..." if len(values) > 6 else "")


def _is_emulated(row: Row) -> bool:
    return bool(row["emulated"]) and not is_really(row.get("card"), row["gpu_name"], row["gpu_total_bytes"])


def _differences(points: list[Pair], of_prediction: bool) -> list[str]:
    """What else changed between the rows that were paired."""
    old, new = ([row for pair in points for row in getattr(pair, side)] for side in ("base", "new"))
    notes = []
    crossed = dict.fromkeys((hardware(pair.base[0]), hardware(pair.new[0])) for pair in points)
    if not of_prediction:
        notes += [f"Different hardware: {was} -> {now}." for was, now in crossed if was != now]
        hosts = [_listed((row for row in rows if row["device"] == "cpu"), "node") for rows in (old, new)]
        if all(hosts) and hosts[0] != hosts[1]:
            notes.append(f"Different machines, whose CPUs may differ: {hosts[0]} -> {hosts[1]}.")
    elif hosts_of_cards := _listed((row for row in (*old, *new) if _is_emulated(row)), "gpu_name"):
        notes.append(f"The card was emulated on {hosts_of_cards}, whose kernels may need other memory than its own.")
    changes = [(name, _listed(old, name), _listed(new, name)) for name in (*VERSIONS, "allocator_config")]
    if all(hub_kernels := [_listed(rows, "hub_kernels") for rows in (old, new)]):  # null in rows from older releases
        changes.append(("hub_kernels", hub_kernels[0], hub_kernels[1]))
    if changed := [
        f"{name.removesuffix('_version')} {was or 'none'} -> {now or 'none'}"
        for name, was, now in changes
        if was != now and ((was and now) or not of_prediction)
    ]:
        notes.append(f"Changed: {'; '.join(changed)}.")
    return notes


def _why_no_pairs(pairing: Pairing) -> list[str]:
    old, new = ([pair.params for pair in pairing.points if getattr(pair, side)] for side in ("base", "new"))
    if not old or not new:
        return [f"{'NEW' if old else 'BASE'} has no trials."]
    return [
        f"No value of {name} is in both: {_listed(old, name) or 'none'} -> {_listed(new, name) or 'none'}."
        for name in old[0]
        if not {str(params[name]) for params in old} & {str(params[name]) for params in new}
    ]
