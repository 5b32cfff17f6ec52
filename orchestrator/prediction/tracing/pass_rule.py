"""Works out what the passes of a loop allocate from two traced ones, where shapes grow by the same amount in each.

A kernel's temporaries need not grow evenly: attention splits its keys in steps, for one. So they are not extrapolated.
The kernel's arguments are, and its rule is applied to them for every pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..allocator.ledger import LogSpan, only_allocates
from ..allocator.passes import ALLOCATE, FREE_OWN, FREE_PREVIOUS, Allocation, Script
from ..kernels.allocations import CALL_WORKSPACE, FREE, OUTPUT, TEMPORARY, Action
from ..kernels.traced_gpu import TracedGpu
from .operators import KernelCall, Output

_KERNEL = 3  # a kind of step, beside a script's three
_NUMBER = object()  # stands where an integer was taken out of a kernel call


class TracedKernel(NamedTuple):
    """A call of an operator that has a rule."""

    call: KernelCall
    start: int  # the part of the log that it wrote
    end: int
    output_ids: list[int]  # 0 for a result that has no allocation


class TracedPass:
    """A pass taken apart into its sizes and shapes, and its form, which is all the rest."""

    def __init__(self, entries: list[Allocation], kernels: list[TracedKernel], previous_ids: list[int]) -> None:
        """The kernels' positions count from the first entry. `previous_ids` are the last pass's survivors."""
        span = LogSpan(entries)
        self.survivors = span.survivors
        self.frees_just_previous = span.freed_older.keys() == set(previous_ids) and only_allocates(entries)
        self.steps: list[tuple[Any, ...]] = []
        self.sizes: list[int] = []
        self._slots = {allocation_id: slot for slot, allocation_id in enumerate(span.survivors)}
        self._previous = {allocation_id: slot for slot, allocation_id in enumerate(previous_ids)}
        calls: dict[int, tuple[int, KernelCall]] = {}
        done = 0
        for call, start, end, output_ids in kernels:
            self._add(entries[done:start])
            number, _ = calls.setdefault(id(call), (len(calls), call))
            self.steps.append((_KERNEL, number, [self._slot(each) if each else None for each in output_ids]))
            done = end
        self._add(entries[done:])
        self.slots = len(self._slots)
        self.shapes: list[list[int]] = [[] for _ in calls]
        self.calls = [_take_numbers(call, self.shapes[number]) for number, call in calls.values()]

    def _slot(self, allocation_id: int) -> int:
        return self._slots.setdefault(allocation_id, len(self._slots))

    def _add(self, entries: list[Allocation]) -> None:
        for allocation_id, size in entries:
            if size > 0:
                self.steps.append((ALLOCATE, self._slot(allocation_id)))
                self.sizes.append(size)
            elif allocation_id in self._slots:
                self.steps.append((FREE_OWN, self._slots[allocation_id]))
            else:
                self.steps.append((FREE_PREVIOUS, self._previous.get(allocation_id)))


class _Line(NamedTuple):
    """A number that grows evenly."""

    start: int
    slope: int


def _lines(first: list[int], second: list[int]) -> list[_Line]:
    return [_Line(b, b - a) for a, b in zip(first, second, strict=True)]


def _at(lines: list[_Line], later: int) -> list[int]:
    return [start + slope * later for start, slope in lines]


class PassRule:
    """`later` counts passes from the second traced one."""

    def __init__(self, first: TracedPass, second: TracedPass, gpu: TracedGpu, columns: dict[int, str]) -> None:
        """The two must be `alike`. `columns` has the breakdown's column for some allocation ids."""
        self._traced, self._gpu = second, gpu
        self._columns = {slot: columns[each] for slot, each in enumerate(second.survivors) if each in columns}
        self._sizes = _lines(first.sizes, second.sizes)
        self._distinct_sizes = list(dict.fromkeys(self._sizes))
        self._shapes = [_lines(a, b) for a, b in zip(first.shapes, second.shapes, strict=True)]
        self._growing = [number for number, lines in enumerate(self._shapes) if any(line.slope for line in lines)]
        self._actions = [self._apply_kernel_rule(number, 0) for number in range(len(self._shapes))]
        self._scripts: dict[object, Script] = {}

    @staticmethod
    def alike(first: TracedPass, second: TracedPass) -> bool:
        same_form = (first.steps, first.calls) == (second.steps, second.calls)
        return same_form and first.frees_just_previous and second.frees_just_previous

    def holds_for(self, traced: TracedPass, later: int) -> bool:
        """Whether a pass was traced as the rule says. The one before it may have left its tensors in another order."""
        return (
            _without_previous_slots(traced.steps) == _without_previous_slots(self._traced.steps)
            and traced.calls == self._traced.calls
            and traced.sizes == _at(self._sizes, later)
            and traced.shapes == [_at(lines, later) for lines in self._shapes]
        )

    def script_and_sizes(self, later: int) -> tuple[Script, list[int]]:
        for number in self._growing:
            self._actions[number] = self._apply_kernel_rule(number, later)
        form = tuple((a.kind, a.which, bool(a.size)) for number in self._growing for a in self._actions[number])
        key = (form, *(len(self._actions[number]) for number in self._growing))
        script = self._scripts.get(key) or self._scripts.setdefault(key, self._write_script())
        return script, _at(self._distinct_sizes, later) + [a.size for actions in self._actions for a in actions]

    def _apply_kernel_rule(self, number: int, later: int) -> list[Action]:
        call = _put_numbers(self._traced.calls[number], iter(_at(self._shapes[number], later)))
        return self._gpu.ask(lambda gpu: KernelCall(*call).allocations(gpu).finish())

    def _write_script(self) -> Script:
        """For the kernels' present actions. A pass's sizes are the distinct ones, and then one for each action."""
        position_of = {line: position for position, line in enumerate(self._distinct_sizes)}
        starts = [len(position_of)]
        for actions in self._actions:
            starts.append(starts[-1] + len(actions))
        lines, slots = iter(self._sizes), self._traced.slots
        positions: dict[int, int] = {}  # by slot
        steps: list[tuple[int, int, int]] = []

        def add(kind: int, slot: int, position: int = 0) -> None:
            if kind == ALLOCATE:
                positions[slot] = position
            steps.append((kind, slot, 0 if kind == FREE_PREVIOUS else positions[slot]))

        for kind, which, *output_slots in self._traced.steps:
            if kind != _KERNEL:
                add(kind, which, position_of[next(lines)] if kind == ALLOCATE else 0)
                continue
            temporaries: dict[int, int] = {}
            # The traced passes have already allocated any cached workspace.
            for position, action in enumerate(self._actions[which], starts[which]):
                if action.kind == OUTPUT and action.size:
                    add(ALLOCATE, output_slots[0][action.which], position)
                elif action.kind in (TEMPORARY, CALL_WORKSPACE) and action.size:
                    temporaries[action.which], slots = slots, slots + 1
                    add(ALLOCATE, temporaries[action.which], position)
                elif action.kind == FREE and action.which in temporaries:
                    add(FREE_OWN, temporaries[action.which])
        carried = [positions[slot] for slot in range(len(self._traced.survivors))]
        return Script(steps, slots, len(positions), carried, self._columns)


def _without_previous_slots(steps: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return [step[:1] if step[0] == FREE_PREVIOUS else step for step in steps]


def _take_numbers(thing: Any, numbers: list[int]) -> Any:
    """A copy with each integer moved to `numbers`."""
    if type(thing) is int:
        numbers.append(thing)
        return _NUMBER
    if isinstance(thing, list | tuple):
        items = [_take_numbers(item, numbers) for item in thing]
        return Output(*items) if type(thing) is Output else tuple(items)
    return thing


def _put_numbers(thing: Any, numbers: Iterator[int]) -> Any:
    if not isinstance(thing, tuple):
        return thing
    items: list[Any] = [next(numbers) if item is _NUMBER else _put_numbers(item, numbers) for item in thing]
    return Output(*items) if type(thing) is Output else tuple(items)
