"""What passes between a trial and the driver."""

import pytest
from folders import trial

from orchestrator.isolation.streams import MessageReader, frame
from orchestrator.protocol.columns import Columns
from orchestrator.protocol.messages import Finished, Message, RowWarning
from orchestrator.protocol.results import RankResult, fold
from orchestrator.protocol.status import Status
from orchestrator.results import parts


def test_a_misspelt_column_raises_wherever_it_is_written():
    with pytest.raises(TypeError, match="peak_alocated_bytes"):
        Columns.of({"peak_alocated_bytes": 1})
    with pytest.raises(AttributeError, match="peak_alocated_bytes"):
        Columns().peak_alocated_bytes = 1
    with pytest.raises(KeyError, match="@stage"):
        parts.to_table([trial({}) | {"@stage": []}])


def test_an_update_keeps_what_it_does_not_know_and_takes_zero_and_false():
    columns = Columns(weights_bytes=5, slack_bytes=7, shared=True)
    columns.update(Columns(slack_bytes=0, shared=False))
    assert columns.known() == {"weights_bytes": 5, "slack_bytes": 0, "shared": False}


def test_a_tasks_column_is_not_taken_for_ours():
    row = Columns(status=Status.OK).known() | dict.fromkeys(Columns.__dataclass_fields__.keys() - {"status"})
    assert Columns.from_row(row | {"close": "the task's", "_close": True}).close is True


def test_messages_keep_their_ranks_however_the_pipe_cuts_them():
    sent = [Message(3, RowWarning("late")), Message(0, Columns(status=Status.OOM))]
    reader = MessageReader()
    assert [message for byte in b"".join(map(frame, sent)) for message in reader.feed(bytes([byte]))] == sent


def rank(status, peak=None, warning=None, finished=True):
    result = RankResult(Columns(status=status, peak_allocated_bytes=peak))
    if warning:
        result.apply(RowWarning(warning))
    if finished:
        result.apply(Finished([]))
    return result


def test_the_highest_rank_speaks_for_a_trial_and_all_warnings_are_kept_once():
    ranks = [rank(Status.OK, 1, "a"), rank(Status.OK, 9, "b")]
    result = fold([*ranks, rank(Status.OK, 5, "a")])
    assert (result.columns.peak_allocated_bytes, result.columns.warnings) == (9, "a; b")
    assert result.reusable


def test_one_ranks_oom_outweighs_its_peers_errors_and_only_a_dead_culprit_rules_out_reuse():
    ranks = [rank(Status.OK, 9), rank(Status.ERROR, finished=False), rank(Status.OOM)]
    assert (fold(ranks).status, fold(ranks).reusable) == ("oom", True)
    assert (fold(ranks[:2]).status, fold(ranks[:2]).reusable) == ("error", False)
