from typing import Any

import click

from .common import TakesParameters, snapshot_option, sweep_arguments


@click.command(cls=TakesParameters)
@sweep_arguments
@snapshot_option
def predict(**given: Any) -> None:
    """Work out each point's GPU memory and speed, with no GPU and no weights.

    Takes what `run` takes, and writes the same tables. card picks the capacity, the kernels and the speed; with
    no card nothing limits the memory, and the kernels are an H200's.

    \b
    Example:
      vramsweep predict train model=llama-3.1-8b method=lora seq_len=2048 \\
          card=rtx-4090,l40s,a100-80gb
    """
    from .sweep_command import sweep_command

    sweep_command(predict=True, **given)
