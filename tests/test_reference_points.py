"""Holds predictions to the byte: to what a real GPU measured or, where one is known to be off, to its recorded figure.

scripts/check-prediction does the same for every point.
"""

import pytest
import reference_points
from support import assert_breakdown_is_sound, trial_of

SIZES = ("batch_size", "seq_len", "new_tokens", "warmup", "steps")


def traits(point):
    """What a point exercises: its model, its status, each option, and its task with its scheme."""
    options = {(name, str(value)) for name, value in reference_points.params(point).items() if name not in SIZES}
    return options | {("status", point["status"]), (point["task"], point.get("quantization"))}


def sample():
    """Each point that exercises something that those before it do not. The last in the files are the quickest."""
    seen = set()
    for point in reversed(reference_points.read(*reference_points.FILES)):
        if not traits(point) <= seen:
            seen |= traits(point)
            yield point


@pytest.mark.parametrize("point", list(sample()), ids=reference_points.label)
def test_it_is_predicted_to_the_byte(point, tmp_path):
    row = trial_of(predict=True, **reference_points.case(point, tmp_path)).columns
    assert reference_points.outcome(row) == reference_points.expected_prediction(point), row["error"]
    if row["status"] == "ok" and row["total_parameters"]:
        assert_breakdown_is_sound(row)
