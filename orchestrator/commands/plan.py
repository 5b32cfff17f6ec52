"""One plan: a search by prediction, and then, if that is asked for, measurements of the best."""

import dataclasses
from collections.abc import Callable

from ..analysis import roles, stored_plan
from ..analysis.plans import Plan, rank_measured, tabulate
from ..errors import InputError, RunError, suggest
from ..executors import local
from ..executors.ray import connect
from ..present.terminal.plan_progress import PlanProgress
from ..present.terminal.plans import notes_of
from ..present.terminal.views import print_input_notes
from ..protocol.orders import ZygoteAddress
from ..results.store import open_store
from ..schedule.archive import Archive
from ..schedule.scheduler import evaluate
from ..search.plan import Measurements, PlanSearch
from ..search.plan_space import spaces_of
from ..sweep.load import Sweep
from ..sweep.wishes import Wishes, card_name
from .run_sweep import manifest_of, warn_of_input


def make_plan(sweep: Sweep, wishes: Wishes, zygote: ZygoteAddress | None = None) -> Plan:
    """By prediction alone. Progress and warnings go to stderr."""
    _check(sweep, wishes)
    spaces, left_out = spaces_of(sweep, wishes.global_batch)
    search = PlanSearch(spaces, wishes)
    sweep = dataclasses.replace(sweep, points=search.first_points)
    print_input_notes(sweep)
    with PlanProgress(sweep, spaces, "Searching by prediction") as progress:
        warn_of_input(sweep, progress.warn)
        _warn_of_prices(sweep, wishes, progress.warn)
        if wishes.measure and not sweep.options.address:
            _warn_of_cpu(sweep, progress.warn)
        with (
            local.open_executor(sweep, progress.warn, zygote) as executor,
            open_store(sweep.options.out, manifest_of(sweep), progress.warn) as store,
        ):
            archive = Archive(store, sweep, executor, [], progress.warn, listed=())
            store.note_declared(roles.declared_by(sweep.all_points, archive.task_name))
            stop_early = not sweep.options.keep_going
            evaluation = evaluate(
                [], executor, searches=[search], archive=archive, listener=progress, stop_early=stop_early
            )
            archive.finish()
    if evaluation.stopped:
        raise RunError(f"stopped early: {evaluation.stopped}. --keep-going goes on anyway")
    if len(rates := {choice.rate_name for choice in search.best}) > 1:
        raise RunError(f"{' and '.join(sorted(rates))} cannot be ranked against each other; plan for each apart")
    predicted = tabulate(search.best, search.by_space, store.results, wishes)
    plan = Plan(wishes, sweep.options.out, search.by_space, predicted, search.shortfall, left_out)
    stored_plan.record(plan, archive.task_name(sweep.points[0]), notes_of(plan))
    return plan


def measure_best(plan: Plan, sweep: Sweep) -> None:
    """Adds the measurements to the plan, if any were asked for."""
    if not (best := plan.predicted.choices[: plan.wishes.measure or 0]):
        return
    sweep = dataclasses.replace(sweep, points=[choice.point for choice in best])
    with (
        PlanProgress(sweep, [space for space, _ in plan.tried], f"Measuring the best {len(sweep.points)}") as progress,
        connect.open_executor(sweep, progress.warn) as executor,
        open_store(sweep.options.out, manifest_of(sweep), progress.warn) as store,
    ):
        archive = Archive(store, sweep, executor, [], progress.warn, listed=())
        search = Measurements(sweep.points, plan.wishes)
        evaluate([], executor, searches=[search], archive=archive, listener=progress)
        archive.finish()
    plan.measured = tabulate(rank_measured(search.choices, plan.wishes), plan.tried, store.results, plan.wishes)
    plan.rejected = [choice for choice in search.choices if not choice.will_do]
    stored_plan.record(plan, archive.task_name(sweep.points[0]), notes_of(plan))


def _check(sweep: Sweep, wishes: Wishes) -> None:
    if sweep.goals:
        raise InputError(f"{sweep.spec.source}: a plan searches the batch itself; remove largest or smallest")
    if len({point.task for point in sweep.points}) > 1:
        raise InputError("the speeds of different tasks cannot be ranked; choose one with task=NAME")
    if any(point.cap is None for point in sweep.points):
        raise InputError("a plan needs a limit: set card (such as card=rtx-4090,h100) or memory_limit")
    if wishes.measure and any(point.real_ranks < (point.world_size or 1) for point in sweep.points):
        raise InputError("--measure: times with emulated peers leave out communication, so they cannot be ranked")
    cards = dict.fromkeys(point.value("card") for point in sweep.points)
    if wishes.by == "cost" and None in cards:
        raise InputError("--by cost: a price is a card's; set card")
    if wishes.by == "cost" and (unpriced := [card_name(card) for card in cards if not wishes.price_of(card)]):
        flags = " ".join(f"--price {name}=PER_GPU_HOUR" for name in unpriced)
        raise InputError(f"--by cost needs every card's price; add {flags}")


def _warn_of_cpu(sweep: Sweep, warn: Callable[[str], None]) -> None:
    """Before the search, which may be long. Raises if the options ask for a GPU that is not here."""
    if not connect.this_machine(sweep.options, warn=lambda text: None).uses_gpus and sweep.options.device == "auto":
        warn("--measure: there is no usable GPU here, so the best will be run and ranked on the CPU")


def _warn_of_prices(sweep: Sweep, wishes: Wishes, warn: Callable[[str], None]) -> None:
    cards = dict.fromkeys(card_name(card) for point in sweep.points if (card := point.value("card")))
    for name in wishes.price:
        if name not in cards:
            warn(f"--price: {name} is not among this plan's cards; {suggest(name, cards)}")
