"""Runs a library call's sweep in a process of its own.

Ray's network settings count only before it is imported, and a process can hold one Ray. The caller may have imported
it, or started one, and keeps it untouched.
"""

import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, RunError, suggest
from ..machine import processes
from ..signatures import importing
from ..sweep.functions import with_named_tasks

if TYPE_CHECKING:
    import polars as pl


@dataclass
class LibraryCall:
    sweep: Any
    overrides: Mapping[str, Any] | None
    only: Mapping[str, Any] | None
    options: dict[str, Any]
    search: dict[str, Any] | None = None
    predict: bool = False
    plan: dict[str, Any] | None = None


def run_in_process(call: LibraryCall) -> dict[str, "pl.DataFrame"]:
    """The run's tables. Its progress goes to our `sys.stderr`, which a notebook shows."""
    if importing.being_imported:
        raise InputError("it starts a sweep as it is imported; put that call under if __name__ == '__main__'")
    request = _pickled(call)
    with tempfile.TemporaryDirectory(prefix="vramsweep-") as folder:
        mailbox = Path(folder, "request")
        mailbox.write_bytes(request)
        command = processes.python(__name__, mailbox, os.getpid())
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
        ) as child:
            assert child.stderr
            try:
                for line in child.stderr:
                    sys.stderr.write(line)
            except BaseException:
                child.terminate()
                child.communicate()
                raise
        answer = pickle.loads(mailbox.read_bytes())
    if isinstance(answer, LibraryCall):
        raise RunError(f"the sweep's process ended with code {child.returncode}; finished trials are kept")
    if isinstance(answer, Exception):
        raise answer
    return dict(answer)


def _pickled(call: LibraryCall) -> bytes:
    sweep, overrides = with_named_tasks(call.sweep), with_named_tasks(call.overrides)
    if not isinstance(sweep, str | os.PathLike | Mapping):
        raise InputError(f"a {type(sweep).__name__} is no sweep; give a file, a dict, a task's name or a function")
    if not all(isinstance(values, Mapping | None) for values in (overrides, call.only)):
        raise InputError("overrides and only are dicts, such as {'batch_size': [1, 2]}")
    file = io.BytesIO()
    _PlainPickler(file).dump(replace(call, sweep=sweep, overrides=overrides))
    return file.getvalue()


class _PlainPickler(pickle.Pickler):
    """Refuses what the other process could not load, because only the caller has its code."""

    def reducer_override(self, value: Any) -> Any:
        is_local = "<" in getattr(value, "__qualname__", "") or getattr(value, "__module__", None) == "__main__"
        if is_local or isinstance(value, Iterator):
            raise InputError(f"{value!r} cannot be a parameter; use numbers, text, lists and mappings")
        return NotImplemented


def _serve(call: LibraryCall) -> dict[str, "pl.DataFrame"]:
    from ..sweep.load import load_sweep
    from ..sweep.options import TYPES
    from ..sweep.spec import SpecReader, search_asked
    from ..sweep.wishes import read_wishes
    from .head_start import HeadStart

    for name in call.options:
        if name not in TYPES:
            raise InputError(
                f"there is no option '{name}'; parameters go in the second argument; {suggest(name, TYPES)}"
            )
    reader = SpecReader("overrides", Path.cwd())
    overrides, only = (
        reader.read({"grid": dict(given)}, "-").root.axes if given else {} for given in (call.overrides, call.only)
    )
    bounds = dict(call.search or {})
    search = search_asked(bounds.pop("largest", None), bounds.pop("smallest", None), bounds)
    wishes = read_wishes(call.plan) if call.plan else None
    with HeadStart(call.predict) as head_start:
        sweep = load_sweep(call.sweep, overrides, call.options, only, search, read=head_start.read_tasks)
        if call.search and not sweep.goals:
            raise InputError("name the parameter to search with largest=NAME or smallest=NAME")
        zygote = head_start.zygote_for(sweep)
        from ..present.terminal import output  # only now, so that the zygote does not wait for these
        from .run_sweep import executor_for, run_sweep

        if wishes:
            from ..present.terminal.plans import print_notes
            from .plan import make_plan, measure_best

            plan = make_plan(sweep, wishes, zygote)
            measure_best(plan, sweep)
            print_notes(plan, stderr=True)
            return {"plan": plan.answer.frame}
        run = run_sweep(sweep, executor_for(call.predict, zygote))
    for gate in run.gates:
        if not gate.passed:
            output.warn(f"a gate failed: {gate.gate} {gate.where}: {gate.note or gate.seen}")
    if run.stopped:
        output.warn(
            f"stopped early, with {run.unfinished:,} points left: {run.stopped}. keep_going=True runs them anyway"
        )
    return run.results.tables


def main() -> None:
    mailbox = Path(sys.argv[1])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    processes.die_with_parent(int(sys.argv[2]), signal.SIGTERM)
    answer: Any
    try:
        answer = _serve(pickle.loads(mailbox.read_bytes()))
    except (InputError, RunError) as error:
        answer = error
    except KeyboardInterrupt:
        sys.exit(130)
    mailbox.write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main()
