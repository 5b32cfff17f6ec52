from typing import Any

import click

from .common import TakesParameters, hardware_options, sweep_arguments


@click.command(cls=TakesParameters)
@click.option("--largest", metavar="NAME", help="The integer parameter to search.")
@click.option("--smallest", metavar="NAME", help="Instead, one that saves memory as it grows, such as world_size.")
@click.option("--min", "lowest", metavar="A", help="The lowest value to try.  [default: the step]")
@click.option("--max", "highest", metavar="B", help="The highest.  [default: the model's limit, or 1000000]")
@click.option("--step", metavar="S", help="Try only A, A+S, A+2S...  [default: 1]")
@click.option("--headroom", metavar="5%", help="Leave this share of the memory free.")
@click.option("--predict", is_flag=True, help="Answer from prediction alone, with no GPU. Needs card or memory_limit.")
@sweep_arguments
@hardware_options
def fit(
    largest: str | None,
    smallest: str | None,
    lowest: str | None,
    highest: str | None,
    step: str | None,
    headroom: str | None,
    predict: bool,
    **given: Any,
) -> None:
    """Find, for each point, the largest or the smallest value that fits.

    Every probe is a whole trial, kept as a row. The answer has an ok at it, and an oom one step beyond.
    On a GPU, the search starts where prediction expects that edge.

    \b
    Example:
      vramsweep fit train model=llama-3.1-8b method=lora card=rtx-4090 \\
          quantization=none,nf4 --largest batch_size
      vramsweep fit train model=llama-3.1-70b parallel=fsdp card=h100 \\
          checkpointing=true --smallest world_size --predict
    """
    from ..sweep.spec import search_asked
    from .sweep_command import sweep_command

    bounds = {"min": lowest, "max": highest, "step": step, "headroom": headroom}
    if not (largest or smallest) and any(bounds.values()):
        raise click.UsageError("--min, --max, --step and --headroom go with --largest NAME or --smallest NAME")
    sweep_command(search=search_asked(largest, smallest, bounds, "--"), answers=True, predict=predict, **given)
