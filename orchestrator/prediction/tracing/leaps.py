"""Leaps over most tokens of a long generation, and still gives the allocator every request of every token.

A pass runs from the end of one forward call of the model to the end of the next.

1. Passes are traced until two in a row are alike. They give a rule for all later ones (pass_rule.py), unless they run
   code of the user's, which may do anything at a later token.
2. A fork tries the leap: one pass takes in all the skipped tokens at once, and the next must be as the rule says. If it
   is not, something changes on the way, as when a sliding window fills, and more forks find how far the rule holds.
3. The trial makes that leap with its allocations withheld, and the allocator is given the rule's passes instead.
"""

import contextlib
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn

import torch

from ...machine import processes
from ..allocator.ledger import LogSpan, only_allocates, spelt_out
from ..allocator.passes import Allocation, Pass
from ..errors import Untraceable
from ..timing.timeline import Entry
from .callees import unknown_callees
from .pass_rule import PassRule, TracedKernel, TracedPass
from .tracer import Tracer

_FEWEST_SKIPPED = 12  # a shorter leap takes longer than tracing
_PASSES_OF_A_LEAP = 2

_Passes = Generator[None, None, Any]  # a pass of the loop runs during each `yield`


class Leaps:
    """A context for one run of the decoding loop, which calls `end_pass` and obeys `skipping`."""

    def __init__(self, tracer: Tracer, passes: int) -> None:
        self._tracer, self._ledger = tracer, tracer.ledger
        self._left = passes
        self._schedule = self._run()
        self._is_fork = False
        self._latest_work: list[Entry] = []  # of the last pass that was traced
        self.skipping = 0
        """How many tokens the running pass must take in besides its own."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.refuse()
        self._ledger.withheld = self._tracer.kernels = None
        self._schedule.close()

    def end_pass(self) -> None:
        self._tracer.flush()
        self._left -= 1
        next(self._schedule, None)

    def refuse(self) -> None:
        """If a leap is being tried, it has failed."""
        if self._is_fork:
            os._exit(1)

    def _most_skipped(self) -> int:
        return self._left - _PASSES_OF_A_LEAP - 1  # the last pass is always traced

    def _run(self) -> _Passes:
        """It starts when the prompt's pass has ended."""
        earlier: TracedPass | None = None
        pause, timeline = _FEWEST_SKIPPED, self._tracer.timeline
        while self._most_skipped() >= _FEWEST_SKIPPED:
            start = len(self._ledger.log)
            with contextlib.ExitStack() as stack:  # watching is slow, and one of the two passes is enough
                unknown = stack.enter_context(unknown_callees()) if earlier else set()
                latest = yield from self._trace(list(earlier.survivors) if earlier else [])
            if earlier and PassRule.alike(earlier, latest):
                with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                    rule = PassRule(earlier, latest, self._tracer.gpu, self._ledger.columns)
                if not unknown and (skipped := (yield from self._longest_leap(rule, latest))):
                    hooks = [hook for position, hook in self._ledger.hooks if position > start]
                    with timeline.left_out():
                        before = self._latest_work
                        landing = yield from self._leap(rule, latest, skipped)
                    timeline.add_passes(before, self._latest_work, skipped + _PASSES_OF_A_LEAP)
                    self._replay(rule, latest, landing, skipped + _PASSES_OF_A_LEAP, hooks)
                else:  # an attempt costs time, so one is made less and less often
                    for _ in range(pause):
                        yield
                    pause *= 2
                earlier = None
            else:
                earlier = latest

    def _trace(self, previous_ids: list[int]) -> Generator[None, None, TracedPass]:
        ledger, start = self._ledger, self._ledger.position()
        kernels: list[TracedKernel] = []
        self._tracer.kernels = kernels
        issued = len(self._tracer.timeline.log)
        yield
        self._latest_work = self._tracer.timeline.log[issued:]
        self._tracer.kernels = None
        entries = spelt_out(ledger.log[start:]) if ledger.withheld is None else ledger.withheld[start:]
        kernels = [each._replace(start=each.start - start, end=each.end - start) for each in kernels]
        return TracedPass(entries, kernels, previous_ids)

    def _longest_leap(self, rule: PassRule, latest: TracedPass) -> Generator[None, None, int]:
        """The most tokens that can be skipped, to within a few; 0 if they are too few."""
        good, bad = 0, self._most_skipped() + 1
        skipped = bad - 1
        while skipped >= _FEWEST_SKIPPED and bad - good > _FEWEST_SKIPPED // 2:
            if not (fork := processes.fork()):
                yield from self._try(rule, latest, skipped)
            if os.waitpid(fork, 0)[1] == 0:
                good = skipped
            else:
                bad = skipped
            skipped = (good + bad) // 2
        return good

    def _try(self, rule: PassRule, latest: TracedPass, skipped: int) -> Generator[None, None, NoReturn]:
        self._is_fork = True
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        landing = yield from self._leap(rule, latest, skipped)
        # After an OOM in mid-leap, the tensors are longer than they would be. A task that goes on must meet it traced.
        if self._tracer.may_catch_oom and self._ledger.allocator.cap is not None:
            self._ledger.on_cap_exceeded = lambda size: self.refuse()
            self._replay(rule, latest, landing, skipped + _PASSES_OF_A_LEAP, hooks=[])
        os._exit(0)

    def _leap(self, rule: PassRule, latest: TracedPass, skipped: int) -> Generator[None, None, TracedPass]:
        """Run the two passes of a leap, and return the second."""
        withheld: list[Allocation] = []
        self._ledger.withheld, self.skipping = withheld, skipped
        readings = self._ledger.readings
        yield
        self.skipping = 0
        self._left -= skipped
        landing = yield from self._trace([])
        self._ledger.withheld = None
        whole = LogSpan(withheld)
        leaves_the_same = whole.freed_older == latest.survivors and whole.survivors == landing.survivors
        unobserved = self._ledger.readings == readings and only_allocates(withheld)
        if not (leaves_the_same and unobserved and rule.holds_for(landing, skipped + _PASSES_OF_A_LEAP)):
            self.refuse()
            raise Untraceable("a generation allocates differently each time that it runs")
        return landing

    def _replay(
        self, rule: PassRule, latest: TracedPass, landing: TracedPass, count: int, hooks: list[Callable[[], None]]
    ) -> None:
        """Give the allocator `count` passes, the last of which leaves the blocks of the landing pass's tensors."""
        ledger = self._ledger
        ids: Sequence[int] = list(latest.survivors)
        sizes = list(latest.survivors.values())
        for later in range(1, count + 1):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                script, all_sizes = rule.script_and_sizes(later)
            each = Pass(script, all_sizes, ledger.new_id(script.slots), ids, sizes)
            ledger.apply_pass(each)
            ids, sizes = each.carried_ids, each.carried_sizes
            if later == count:
                for held_id, block_id in zip(landing.survivors, ids, strict=True):
                    ledger.stand_in(held_id, block_id)
            for hook in hooks:
                hook()
                ledger.hooks.append((len(ledger.log), hook))
