"""Compares the measured with the predicted rows of the verification jobs."""

from collections.abc import Iterable, Mapping

from ..protocol.columns import Columns
from ..protocol.status import Status
from ..protocol.verification import JobComparison, PeakComparison


def compare_jobs(
    job_names: Iterable[str], measured: Mapping[str, Columns], predicted: Mapping[str, Columns]
) -> tuple[dict[str, JobComparison], dict[str, str], dict[str, str]]:
    """Returns the compared, the skipped and the failed jobs. A job is skipped only if its measurement was."""
    compared, skipped, failed = {}, {}, {}
    for name in job_names:
        measurement, prediction = measured.get(name, Columns()), predicted.get(name, Columns())
        if measurement.status == Status.SKIPPED:
            skipped[name] = measurement.error or "no reason was given"
            continue
        try:
            peaks = zip(_get_peaks(measurement, "measurement"), _get_peaks(prediction, "prediction"), strict=True)
        except ValueError as error:
            failed[name] = str(error)
        else:
            compared[name] = JobComparison(*(PeakComparison(*pair) for pair in peaks))
    return compared, skipped, failed


def _get_peaks(row: Columns, source: str) -> tuple[int, int]:
    """Peak allocated and peak reserved bytes. Raises ValueError if the row has none that can be compared."""
    if row.status != Status.OK:
        raise ValueError(f"the {source} has status {row.status}: {row.error}" if row.status else f"no {source} ran")
    if row.caught_ooms:
        raise ValueError(f"the {source} caught an out-of-memory error")
    if not (row.peak_allocated_bytes and row.peak_reserved_bytes):
        raise ValueError(f"the {source} has no peak allocated or no peak reserved memory")
    return row.peak_allocated_bytes, row.peak_reserved_bytes
