"""Grid expansion and trial ids, against a plain model of them."""

import itertools
import random
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.protocol.task import TaskRef
from orchestrator.signatures.type_hints import describe
from orchestrator.sweep import expand
from orchestrator.sweep.files import Models
from orchestrator.sweep.spec import SpecReader


def work(trial, a: int = 0, b: int = 0, c: float = 0.0): ...


REF = TaskRef("work", __name__, "work")
names, numbers = st.sampled_from("abc"), st.integers(0, 3)
grids = st.dictionaries(names, st.lists(numbers, min_size=1, max_size=3), min_size=1)
settings = st.dictionaries(names, numbers, min_size=1)
cases = st.lists(settings | st.builds(dict, grid=grids), min_size=1, max_size=3)


def expanded(document):
    spec = SpecReader("test", Path()).read({"task": "work"} | document, "test")
    leaves = expand.leaves(spec, {}, None)
    expander = expand.Expander({spec.root.axes["task"]: [REF]}, {REF: describe(REF, work)}, Models())
    try:
        found = expander.expand(leaves, spec.exclude, [])[0]
    except InputError as error:
        assert "no point is left" in str(error)
        return []
    return [(point.trial_id, tuple(point.params[name] for name in "abc")) for point in found]


@given(grids, cases, st.lists(settings, max_size=2))
def test_each_point_comes_exactly_once(grid, cases, exclude):
    expected = set()
    for case in cases:
        axes = {name: [0] for name in "abc"} | grid | (case.get("grid") or {n: [v] for n, v in case.items()})
        for values in itertools.product(*axes.values()):
            if not any(rule.items() <= dict(zip(axes, values, strict=True)).items() for rule in exclude):
                expected.add(values)
    found = expanded({"grid": grid, "cases": cases, "exclude": exclude})
    assert sorted(values for _, values in found) == sorted(expected)
    assert len({trial_id for trial_id, _ in found}) == len(expected)


@given(grids, st.integers())
def test_ids_ignore_order_spelling_and_spelt_out_defaults(grid, seed):
    shuffle = random.Random(seed)
    respelt = {
        name: [shuffle.choice([float, str, int])(v) for v in shuffle.sample(values, len(values))]
        for name, values in grid.items()
    }
    respelt = dict(reversed(({name: [0] for name in "abc"} | respelt).items()))
    assert sorted(expanded({"grid": respelt})) == sorted(expanded({"grid": grid}))


def test_an_id_never_changes():
    assert expanded({"params": {"a": 2, "c": 0.5}})[0][0] == "2c878d398fa08a73"
