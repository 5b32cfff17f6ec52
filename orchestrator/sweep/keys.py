"""The model of a sweep file: every key, what it holds and what it means.

spec.py, options.py and expect.py check a file against this, and json_schema.py describes it to editors.
"""

from dataclasses import dataclass

from ..protocol.status import Status
from ..protocol.task import Type


@dataclass(frozen=True)
class Key:
    meaning: str
    kind: Type | None = None  # of a plain value
    section: str | None = None  # or else the entry of SECTIONS that lists the keys of its mapping
    several: bool = False  # it may hold a list of them


_TEXT, _FLAG, _WHOLE = Type("str"), Type("bool"), Type("int", nullable=True)
_TEXTS, _BY_NAME = Type("list", items=(_TEXT,)), Type("dict", items=(Type("any", nullable=True),))

OPTIONS = {
    "out": Key("Where results go.", Type("path")),
    "device": Key("What the trials run on.", Type("choice", choices=("auto", "cuda", "cpu"))),
    "timeout": Key("Stop a trial after this long: seconds, or 5m or 1h.", Type("seconds", bounds=(("gt", 0),))),
    "gpus": Key("Use only this many GPUs.", Type("int", bounds=(("ge", 1),))),
    "per_gpu": Key("Trials on each device at once.", Type("int", bounds=(("ge", 1), ("le", 64)))),
    "address": Key("A running Ray cluster: auto or host:port.", _TEXT),
    "wait": Key("Wait for an autoscaler when no node fits a request.", _FLAG),
    "host_memory": Key("Stop a trial that holds more host memory than this.", Type("bytes", bounds=(("gt", 0),))),
    "rerun": Key("Reuse no stored row.", _FLAG),
    "keep_going": Key("Go on although every trial fails the same way.", _FLAG),
    "prune": Key("Skip points larger in every size than one that ran out of memory.", _FLAG),
    "snapshot": Key("Save each trial's memory for PyTorch's memory viewer.", _FLAG),
}
LARGEST = {
    "name": Key("The integer parameter to search.", _TEXT),
    "min": Key("The lowest value to try.", _WHOLE),
    "max": Key("The highest value to try.", _WHOLE),
    "step": Key("Try only min, min + step, and so on.", Type("int", nullable=True, bounds=(("ge", 1),))),
    "headroom": Key("A share of the memory to leave free, such as 5%.", Type("str", nullable=True)),
}
GATE = {
    "metric": Key("The column to judge.", _TEXT),
    "min": Key("Its lowest allowed value. Sizes and times may have units.", _TEXT),
    "max": Key("Its highest allowed value. Sizes and times may have units.", _TEXT),
    "target": Key("The value that it should have, in place of min and max.", _TEXT),
    "tolerance": Key("How far it may be from the target: a share such as 5%, or a distance.", _TEXT),
    "status": Key(
        "The statuses that are allowed, in place of a metric.",
        Type("list", items=(Type("choice", choices=tuple(status.value for status in Status)),)),
    ),
    "where": Key("Judge only the rows that have these values.", _BY_NAME),
    "table": Key("The table to judge.", Type("choice", choices=("trials", "stages", "series", "ranks", "fits"))),
    "optional": Key("Leave the gate out when no row matches.", _FLAG),
}
CASE = {
    "task": Key("A built-in task, file.py:function or module:function; or a list of them.", _TEXTS),
    "params": Key("One value for each name.", _BY_NAME),
    "grid": Key("A list of values for each name. Every combination is a point.", _BY_NAME),
    "cases": Key("Settings that go together, each crossed with the grid above it.", section="case", several=True),
    "largest": Key("Search for the largest value of one parameter that fits.", _TEXT, section="largest"),
    "smallest": Key("Search for the smallest value that fits, as of world_size.", _TEXT, section="largest"),
}
TOP = {
    **CASE,
    "name": Key("Names the results folder and the report.", _TEXT),
    "description": Key("Shown in the report.", _TEXT),
    "exclude": Key("Rules. A point is dropped if it matches every name in one.", _BY_NAME, several=True),
    "expect": Key("Gates on the results.", section="gate", several=True),
    "summary": Key("SQL over this run's tables, printed at the end.", _TEXT),
    "pass_env": Key("Variables that trials get from your environment, and that are not stored.", _TEXTS),
    **OPTIONS,
    "$schema": Key("Where an editor finds the schema of this file.", _TEXT),
}
SECTIONS = {"case": CASE, "largest": LARGEST, "gate": GATE}


def kinds(keys: dict[str, Key]) -> dict[str, Type]:
    """The type of each key that can hold a plain value."""
    return {name: key.kind for name, key in keys.items() if key.kind}
