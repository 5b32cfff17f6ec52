import sys
from pathlib import Path
from typing import Any

import click

from . import completion
from .common import TakesParameters, flag, format_option

_WISHES = ("by", "tokens", "price", "headroom", "top", "measure", "global_batch", "max_latency", "max_first_token")


@click.command(cls=TakesParameters)
@click.argument("sweep", shell_complete=completion.sweeps)
@click.argument("overrides", nargs=-1, metavar="[NAME=VALUE[,VALUE...]]...")
@click.option("--by", type=click.Choice(["speed", "cost"]), help="What to rank by.  [default: speed]")
@click.option("--tokens", metavar="N", help="The size of the job, such as 100M, for hours and cost.")
@click.option("--price", multiple=True, metavar="CARD=PER_GPU_HOUR", help="What a card costs, in any one currency.")
@click.option("--headroom", metavar="5%", help="Leave this share of the memory free.  [default: 5%]")
@click.option("--global-batch", metavar="N", help="Keep batch_size * accumulation * world_size at N.")
@click.option("--max-latency", metavar="TIME", help="The longest that a step may take: for generate, a whole answer.")
@click.option("--max-first-token", metavar="TIME", help="The longest wait for the first token, such as 500ms.")
@click.option("--top", metavar="N", help="Print the best N.  [default: 5, and the best of each listed combination]")
@click.option("--measure", metavar="N", help="Then run the best N, and rank them by what was measured.")
@click.option("--out", metavar="DIR", type=click.Path(), help="Where results go.  [default: results/NAME]")
@click.option("--timeout", metavar="TIME", help="Stop a trial after this long: 90, 5m, 1h.  [default: 1800]")
@flag("--rerun", "Reuse no stored row.")
@flag("--keep-going", "Go on although every trial fails the same way.")
@click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), help="For --measure.  [default: auto]")
@click.option("--gpus", metavar="N", help="Measure on only N GPUs.  [default: all visible]")
@click.option("--address", metavar="ADDRESS", help="Measure on a running Ray cluster: auto or host:port.")
@format_option
def plan(sweep: str, overrides: tuple[str, ...], style: str, **options: Any) -> None:
    """Find the fastest or the cheapest settings that fit, with no GPU.

    A name that is given is searched over exactly its values. Unasked, only what leaves the result the same is varied:
    the batch, checkpointing, the loss, the fused optimizer, and with several GPUs how they share the work.

    \b
    Example:
      vramsweep plan train model=llama-3.1-8b method=lora seq_len=4096 \\
          card=rtx-4090,l40s,h100 --tokens 100M --price h100=2.5
    """
    from ..commands.head_start import HeadStart
    from ..errors import InputError, RunError
    from ..sweep.load import load_sweep
    from ..sweep.overrides import read_overrides
    from ..sweep.wishes import read_wishes
    from .sweep_command import handle_interrupts

    wishes = read_wishes({name: options.pop(name) for name in _WISHES})
    with HeadStart(predict=True) as head_start:
        loaded = load_sweep(sweep, read_overrides(overrides), options, read=head_start.read_tasks)
        zygote = head_start.zygote_for(loaded)
        from ..commands.plan import make_plan, measure_best  # only now, so that the zygote does not wait for polars
        from ..present.terminal import output, plans

        handle_interrupts()
        made = make_plan(loaded, wishes, zygote)
    try:
        measure_best(made, loaded)
    except (InputError, RunError):
        if style == "table":  # the predictions stand, though this machine cannot measure them
            plans.print_plan(made, style)
        raise
    folder = made.folder.relative_to(Path.cwd()) if made.folder.is_relative_to(Path.cwd()) else made.folder
    output.say(f"Results are in {folder}\n")
    plans.print_plan(made, style)
    sys.exit(0 if made.succeeded else 1)
