"""Sends a sweep to a cluster, fetches its results, and describes a cluster to start."""

import importlib
import io
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.clusters import deploy
from orchestrator.clusters.jobs import Jobs, check_upload

from ..errors import InputError
from ..executors import downloads
from ..executors.ray import code_upload
from ..present.terminal import output
from ..results import layout
from ..results.store import open_store
from ..results.tables import Results
from ..sweep.load import load_sweep
from ..sweep.overrides import read_overrides
from ..sweep.points import Point
from .job_bundle import bundle


def submit(sweep: str, overrides: tuple[str, ...], address: str, out: str | None, options: dict[str, Any]) -> str:
    """Returns the job's id."""
    if out and not out.startswith(("/", "~")):
        raise InputError(f"--out {out}: give an absolute path, or one under ~: a job's own folder is deleted after it")
    job = bundle(sweep, overrides, options)
    if names := job.sweep.spec.pass_env:
        output.warn(f"pass_env: Ray would store {', '.join(names)} with the job, so the head's own values are used")
    name = job.sweep.spec.name
    with tempfile.TemporaryDirectory(prefix="vramsweep-") as temporary:
        code_upload.copy_package(Path(temporary))
        code_upload.mirror(job.files, Path(temporary, "sent"))
        check_upload(Path(temporary))
        cwd, out = f"sent{Path.cwd().resolve()}", out or f"~/vramsweep-results/{name}"
        return str(Jobs(address).submit(name, Path(temporary), cwd, ["run", *job.words], out))


def add_fetched(archive: bytes, folder: Path) -> Results:
    """Add fetched results to a folder. Parts never overwrite each other, so nothing that is there is lost."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar, tempfile.TemporaryDirectory() as temporary:
        tar.extractall(temporary, filter="data")
        if (manifest := layout.read_json(Path(temporary, layout.MANIFEST))) is None:
            raise InputError("the job has stored nothing yet; see `vramsweep cluster logs`")
        with open_store(folder, manifest, output.warn) as store:
            store.take_in(Path(temporary))
    return store.results


def prefetch(sweep: str, overrides: tuple[str, ...]) -> Iterator[str]:
    """Download the sweep's models and the studies' corpora. Yields each model's folder, and each corpus's name."""
    loaded = load_sweep(sweep, read_overrides(overrides))
    for asset in code_upload.assets_of(loaded):
        if asset.kind == "hub":
            try:
                yield downloads.fetch(asset.name, asset.revision, asset.weights, adapter=asset.adapter)
            except downloads.Missing as problem:
                raise InputError(str(problem)) from None
    corpora = {point.value("corpus") for point in loaded.all_points if point.task.ref.built_in and _has_corpus(point)}
    for corpus in sorted(corpora):
        try:
            importlib.import_module("orchestrator.tasks.studies.text").read_text(corpus, None)  # it imports torch
        except OSError as problem:
            raise InputError(str(problem)) from None
        yield corpus


def _has_corpus(point: Point) -> bool:
    return "corpus" in point.task.params and point.value("corpus") is not None


def template(kind: str, sweep: str | None, overrides: tuple[str, ...], settings: dict[str, Any]) -> str:
    if (kind in ("kuberay", "slurm")) != bool(sweep):
        problem = "takes no sweep; submit one once it runs" if sweep else "needs a SWEEP"
        raise InputError(f"the {kind} template {problem}")
    if not sweep:
        return str(deploy.render(kind, "cluster", output.warn, **settings))
    job = bundle(sweep, overrides, {}, shared_disk=kind == "slurm")
    spec = job.sweep.spec
    about_sweep = {"words": job.words, "files": job.files, "pass_env": spec.pass_env}
    return str(deploy.render(kind, spec.name, output.warn, **settings, **about_sweep))
