import sys
from pathlib import Path
from typing import Any

import click

from .common import TakesParameters, flag, format_option, together

_address = click.option(
    "--address",
    metavar="URL",
    default="http://127.0.0.1:8265",
    envvar="RAY_API_SERVER_ADDRESS",
    show_default=True,
    help="The head's dashboard.",
)
_job = click.argument("job", required=False)
_overrides = click.argument("overrides", nargs=-1, metavar="[NAME=VALUE[,VALUE...]]...")


def _jobs(address: str) -> Any:
    from orchestrator.clusters.jobs import Jobs

    return Jobs(address)


@click.group()
def cluster() -> None:
    """Send a sweep to a Ray cluster, or describe one to start.

    A submitted sweep runs on the cluster and outlives this machine. Without JOB, a command means the latest.

    \b
    Example:
      vramsweep cluster submit sweep.yaml && vramsweep cluster logs --follow
    """


@cluster.command(cls=TakesParameters)
@click.argument("sweep")
@_overrides
@_address
@click.option("--out", metavar="DIR", help="Where results go on the head.  [default: ~/vramsweep-results/NAME]")
@together(
    *(
        click.option(name, metavar="X", help="As for run.")
        for name in ("--device", "--timeout", "--gpus", "--per-gpu", "--host-memory")
    )
)
@together(*(flag(name, "As for run.") for name in ("--wait", "--rerun", "--keep-going", "--prune", "--snapshot")))
def submit(sweep: str, overrides: tuple[str, ...], address: str, out: str | None, **options: Any) -> None:
    """Check a sweep here, start it on the cluster, and print its job id.

    Submitting it again goes on where it stopped.

    \b
    Example:
      vramsweep cluster submit sweep.yaml batch_size=1,2,4 --wait
    """
    from ..commands import cluster as commands
    from ..present.terminal import output

    click.echo(commands.submit(sweep, overrides, address, out, options))
    output.say("Submitted. Follow it with `vramsweep cluster logs --follow`, then `vramsweep cluster fetch`.")


@cluster.command()
@_job
@_address
@format_option
def status(job: str | None, address: str, style: str) -> None:
    """List the submitted sweeps, or one.

    \b
    Example:
      vramsweep cluster status
    """
    import polars as pl

    from ..present.terminal import output

    jobs = _jobs(address)
    found = pl.DataFrame([jobs.find(job)] if job else jobs.all())
    if found.is_empty() and style == "table":
        output.say("No sweep has been submitted to this cluster.")
    else:
        output.print_frame(found.drop("out") if style == "table" else found, style)


@cluster.command()
@_job
@_address
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends, and exit as it did.")
def logs(job: str | None, address: str, follow: bool) -> None:
    """Print what a submitted sweep has printed.

    \b
    Example:
      vramsweep cluster logs --follow
    """
    jobs = _jobs(address)
    job = jobs.find(job)["job"]
    for text in jobs.logs(job, follow):
        click.echo(text, nl=False)
    if follow and jobs.find(job)["state"] != "succeeded":
        sys.exit(1)


@cluster.command()
@_job
@_address
def stop(job: str | None, address: str) -> None:
    """Stop a submitted sweep. Its finished trials are kept.

    \b
    Example:
      vramsweep cluster stop vramsweep-3fa85f64
    """
    jobs = _jobs(address)
    jobs.stop(job := jobs.find(job)["job"])
    click.echo(f"{job}: {jobs.find(job)['state']}", err=True)


@cluster.command()
@_job
@_address
@click.option("--out", metavar="DIR", type=click.Path(path_type=Path), help="[default: results/NAME]")
def fetch(job: str | None, address: str, out: Path | None) -> None:
    """Copy a submitted sweep's results here, also while it runs.

    \b
    Example:
      vramsweep cluster fetch --out results/big
    """
    from ..commands.cluster import add_fetched
    from ..present.terminal import output, views

    jobs = _jobs(address)
    entry = jobs.find(job)
    folder = out or Path("results", Path(entry["sweep"]).name)
    results = add_fetched(jobs.archive(entry["out"]), folder)
    output.say(
        f"{entry['job']} ({entry['state']}): {views.tally(results.trials['status'].to_list())}. Results are in {folder}"
    )


@cluster.command(cls=TakesParameters)
@click.argument("sweep")
@_overrides
def prefetch(sweep: str, overrides: tuple[str, ...]) -> None:
    """Download a sweep's models and corpora, for nodes that share this disk but are offline.

    \b
    Example:
      vramsweep cluster prefetch sweep.yaml
    """
    from ..commands import cluster as commands

    for folder in commands.prefetch(sweep, overrides):
        click.echo(folder)


@cluster.command(cls=TakesParameters)
@click.argument("kind", type=click.Choice(["aws", "gcp", "hosts", "kuberay", "slurm", "dockerfile"]))
@click.argument("sweep", required=False)
@_overrides
@click.option("--output", "-o", "file", type=click.File("w", lazy=True), default="-", help="[default: stdout]")
@click.option("--nodes", type=click.IntRange(1), default=2, show_default=True, help="GPU nodes, at most.")
@click.option("--gpus", type=click.IntRange(1), default=1, help="GPUs on each node: 1, or as many as --instance has.")
@click.option("--instance", help="aws, gcp: the GPU nodes' machine type.  [default: one with an L4]")
@click.option("--machine-image", help="aws: an AMI's id. gcp: a source image.  [default: one with a recent driver]")
@click.option("--cuda", metavar="VERSION", help="The CUDA build of torch to install, such as 13.0.  [default: as here]")
@click.option("--region", help="aws: the region. gcp: the zone.")
@click.option("--project", help="gcp: the project's id.")
@click.option("--hosts", metavar="HEAD,WORKER...", help="hosts: their private addresses.")
@click.option("--user", default="ubuntu", show_default=True, help="aws, gcp, hosts: the SSH user.")
@click.option("--image", help="The nodes' container image; kuberay needs one that holds vramsweep.")
@click.option("--claim", default="vramsweep-results", show_default=True, help="kuberay: the results' volume claim.")
@click.option("--cache-claim", help="kuberay: a volume claim in which all pods keep models.  [default: none]")
@click.option("--secret", default="vramsweep", show_default=True, help="kuberay: holds HF_TOKEN and pass_env's values.")
@click.option("--partition", help="slurm: the partition.")
@click.option("--account", help="slurm: the account.")
@click.option("--time", default="04:00:00", show_default=True, help="slurm: the time limit.")
def template(kind: str, sweep: str | None, overrides: tuple[str, ...], file: Any, **settings: Any) -> None:
    """Write a `ray up` file, a KubeRay RayJob, a Slurm script or a Dockerfile.

    kuberay and slurm run one sweep, so they need SWEEP.

    \b
    Example:
      vramsweep cluster template slurm sweep.yaml --partition gpu --nodes 4 -o job.sh
    """
    from ..commands import cluster as commands

    if click.get_current_context().get_parameter_source("gpus") is click.core.ParameterSource.DEFAULT:
        settings["gpus"] = None
    file.write(commands.template(kind, sweep, overrides, settings))
