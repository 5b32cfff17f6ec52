import sys
from pathlib import Path

import click

from ..errors import RunError


@click.command()
@click.option(
    "--card", metavar="CARD", help="The card to store this GPU's kernel times for, if its name does not tell."
)
@click.option(
    "--out",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the kernel times here, and store nothing for predictions.",
)
def calibrate(card: str | None, out: Path | None) -> None:
    """Time kernels on this GPU, and verify predicted memory against it.

    Later predictions for this card use the times, and report the verified error for this version of torch.
    Leave the GPU idle meanwhile. The exit code is 1 if the timing or the verification fails.

    \b
    Example:
      vramsweep calibrate
    """
    from ..commands import calibrate as steps
    from ..executors.verifications import write_verification
    from ..present.terminal import output
    from ..present.terminal.verification import print_verification
    from .sweep_command import handle_interrupts

    target = steps.prepare_target(card, out, output.warn)
    handle_interrupts()
    messages, timing_error = [], None
    if target.timings_path:
        try:
            steps.time_kernels(target.timings_path)
        except RunError as error:  # the verification does not need the profiler, so it still runs
            timing_error = error
        else:
            usage = "" if out else f" Predicted times for card={target.timed_card} use it; delete it to go back."
            messages.append(f"Wrote {target.timings_path}.{usage}")
    if not out:
        steps.delete_damaged_verification(target)
    output.say(f"Predicting and then measuring the verification jobs, for card={target.verified_card}")
    verification = steps.verify_target(target)
    output.say("")
    print_verification(verification)
    if not out:
        path = write_verification(verification)
        messages.append(f"Wrote {path}. Predictions for card={target.verified_card} report this result.")
    for message in messages:
        output.console().print(message)
    if timing_error:
        raise timing_error
    sys.exit(1 if verification.list_problems() else 0)
