"""Prints a verification: each job's errors, the skipped and failed jobs, and the verdict."""

from ...analysis.verification_notes import PredictedStack, get_verification_notes
from ...errors import in_short
from ...protocol.verification import MAX_ERROR, JobComparison, PeakComparison, Verification
from ...units import show_bytes
from . import output

_HEADERS = ("job", "verdict", "allocated", "error", "reserved", "error")
_MAX_REASON_LENGTH = 500


def print_verification(verification: Verification) -> None:
    rows = [_format_row(job, comparison) for job, comparison in verification.compared.items()]
    lines = [
        f"{job} {outcome}: {in_short(reason, _MAX_REASON_LENGTH)}"
        for outcome, reasons in (("was skipped", verification.skipped), ("failed", verification.failed))
        for job, reason in reasons.items()
    ]
    if rows:
        output.console().print(f"Measured peaks, and the errors of their predictions. The limit is {MAX_ERROR:.0%}.")
        output.print_table(_HEADERS, rows, [False, False, True, True, True, True], len(rows), keyed=True)
    stack = PredictedStack(verification.card, None, verification.torch_release, verification.summarize())
    for line in (*lines, *get_verification_notes([stack])):
        output.console().print(output.printable(line), soft_wrap=False)


def _format_row(job: str, comparison: JobComparison) -> list[str]:
    verdict = "pass" if comparison.passed else "FAIL"
    return [job, verdict, *_format_peak(comparison.allocated), *_format_peak(comparison.reserved)]


def _format_peak(peak: PeakComparison) -> tuple[str, str]:
    return show_bytes(peak.measured_bytes), f"{peak.error:+.2%}" if peak.error else "exact"
