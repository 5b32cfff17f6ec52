"""Follows a script by its optimizers' updates: times its steps, and decides when it has been seen for long enough."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from orchestrator import Trial

from .script_accelerate import why_not_as_asked
from .script_program import instances
from .script_worst_case import WorstCase, running_trainer

# An optimizer's state appears in its first update, so no fewer steps than this are untimed on a CPU.
_LEAST_WARMUP = 2
_MOST_EXTENSIONS = 3  # a script may make a new optimizer for every example

_Identity = tuple[type, int]  # an optimizer that is made anew for the same parameters is the same


class Updates:
    """A step runs from one update by the leading optimizer to the next.

    The first optimizer leads, until another updates twice without it.
    """

    def __init__(self, trial: Trial, warmup: int, stop: Callable[[], None] | None, worst_case: bool) -> None:
        """Without `stop`, the script runs to its end."""
        self._trial, self._warmup, self._stop = trial, max(warmup, _LEAST_WARMUP), stop
        self._process = os.getpid()
        self._seeks_trainer = worst_case
        self._worst_case: WorstCase | None = None
        self._known: set[_Identity] = set()
        self._leader: _Identity | None = None
        self._in_this_step: set[_Identity] = set()
        self._awaited: set[_Identity] = set()  # the warm-up goes on until these have updated a second time
        self._awaited_until = 0  # or until this many steps, since they may never do so
        self._count = self._extensions = 0
        self._step: int | None = None  # the warm-up or timed step that is running
        self._timed = self._stopped = False
        self._phase = ExitStack()  # holds the warm-up and timed steps, or after those the stage `later`

    @contextmanager
    def followed(self) -> Iterator[None]:
        with register_optimizer_step_post_hook(self._on_update), self._phase:
            self._start_steps()  # the first begins with the script, and holds all of its setting up
            yield

    def after_the_end(self) -> None:
        """Warn of what was missed because the script ended by itself."""
        if self._stopped:
            return
        self._warn_if_no_worst_case()
        if self._count and not self._timed and self._trial.timing.step_s is None:
            self._trial.warn(
                f"the script ended after {self._count} optimizer steps, before any was timed; lower warmup"
            )
        if self._stop and self._trial.device.type == "cpu" and self._is_timing():
            self._trial.warn("the script ended in its timed steps, whose memory a CPU follows only with until=end")

    def _start_steps(self) -> None:
        self._phase.close()
        self._steps = self._trial.steps(alike=self._stop is not None)
        self._phase.callback(self._steps.close)
        self._step = next(self._steps)

    def _is_timing(self) -> bool:
        return self._step is not None and self._step >= self._warmup

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if os.getpid() != self._process:  # a fork inherits the hook, but its work is no part of the figures
            return None
        if self._stopped:  # the script has swallowed the stop
            return self._end_here()
        first = _first_parameter(optimizer)
        identity = (type(optimizer), id(first))
        self._awaited.discard(identity)
        if identity not in self._known:
            self._known.add(identity)
            for model in _models_of(optimizer) or [None]:
                self._trial.track(model, optimizer)
            if warning := why_not_as_asked(self._trial.device):
                self._trial.warn(warning)
            if self._leader:
                self._extend_warmup(identity)
        if self._seeks_trainer and (trainer := running_trainer()):
            self._seeks_trainer = False
            self._worst_case = WorstCase(self._trial, trainer, self._before_worst_case, self._after_steps)
        if self._worst_case and self._worst_case.running:
            return None
        if self._leader in (None, identity) or identity in self._in_this_step:
            self._leader = identity
            self._in_this_step.clear()
            return self._end_step()
        return self._in_this_step.add(identity)

    def _extend_warmup(self, newcomer: _Identity) -> None:
        if self._step is None or self._extensions == _MOST_EXTENSIONS:
            return
        if not self._awaited:
            self._extensions += 1
            self._awaited_until = 2 * self._count + 1
        self._awaited.add(newcomer)
        if self._is_timing():
            self._start_steps()

    def _end_step(self) -> None:
        self._count += 1
        if self._awaited and self._count <= self._awaited_until:
            return
        self._awaited.clear()
        self._timed |= self._is_timing()
        self._step = next(self._steps, None)
        if self._step is not None:
            return
        if self._worst_case and not self._worst_case.due and not self._worst_case.done:
            self._worst_case.due = True  # it runs as the Trainer ends this step
        else:
            self._after_steps()

    def _before_worst_case(self) -> None:
        self._phase.close()
        self._step = None

    def _after_steps(self) -> None:
        if self._stop:
            self._end_here()
        else:  # anew for each update, or the allocator's history would grow for as long as the script trains
            self._phase.close()
            self._phase.enter_context(self._trial.stage("later"))

    def _end_here(self) -> None:
        assert self._stop
        if not self._stopped:
            self._warn_if_no_worst_case()
            self._warn_of_idle_optimizers()
        self._stopped = True
        self._stop()

    def _warn_of_idle_optimizers(self) -> None:
        updated = {parameter for _, parameter in self._known}
        for optimizer in instances(torch.optim.Optimizer):
            if (first := _first_parameter(optimizer)) is not None and id(first) not in updated:
                self._trial.warn(
                    f"the script's {type(optimizer).__name__} had made no update when it was stopped, "
                    "so its state is not counted; raise steps"
                )

    def _warn_if_no_worst_case(self) -> None:
        if self._seeks_trainer or (self._worst_case and not self._worst_case.done):
            self._trial.warn("worst_case did nothing: it needs a script that trains with transformers' Trainer")


def _first_parameter(optimizer: torch.optim.Optimizer) -> torch.Tensor | None:
    groups = getattr(optimizer, "param_groups", ())
    return next((parameter for group in groups for parameter in group["params"]), None)


def _models_of(optimizer: torch.optim.Optimizer) -> list[torch.nn.Module | None]:
    """The outermost modules that hold the optimizer's parameters; of several that hold the same ones, the largest."""
    left = {id(parameter) for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}
    modules = [module for module in instances(torch.nn.Module) if hasattr(module, "_modules")]
    inner = {id(child) for module in modules for child in module.children()}
    held = [(module, set(map(id, module.parameters()))) for module in modules if id(module) not in inner]
    owners: list[torch.nn.Module | None] = []
    for module, parameters in sorted(held, key=lambda each: -len(each[1])):
        if parameters & left:
            owners.append(module)
            left -= parameters
    return owners
