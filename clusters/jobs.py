"""Ray's Jobs API: the sweep's driver runs on the cluster's head, and outlives the machine that sent it."""

import base64
import contextlib
import importlib.util
import logging
import os
import shlex
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, RunError, suggest
from orchestrator.units import MIB, show_bytes

from . import offline
from .attached import TOKEN_ADVICE

_OUT = "vramsweep.out"
_NAME = "vramsweep.sweep"
_MARK = "vramsweep-archive:"
_POLL_SECONDS = 0.5
_MOST_UPLOAD_BYTES = 100 * MIB  # DASHBOARD_CLIENT_MAX_SIZE in ray_constants.py
_ZIP_ENTRY_BYTES, _ZIP_END_BYTES = 76, 22  # an entry has two headers, and its name follows each
# The API has no way to download a file, so a second job prints the results. It needs only Python itself.
_ARCHIVE = f"""
import base64, io, os, sys, tarfile
folder, data = os.path.expanduser(sys.argv[1]), io.BytesIO()
with tarfile.open(fileobj=data, mode="w:gz") as archive:
    for root, _, names in os.walk(folder):
        wanted = [n for n in names if n[0] != "." and not (root == folder and n.endswith(".parquet"))]
        for path in (os.path.join(root, name) for name in wanted):
            try:
                archive.add(path, os.path.relpath(path, folder))
            except FileNotFoundError:
                pass
print("\\n" + {_MARK!r} + base64.b64encode(data.getvalue()).decode() + ".")
"""


def check_upload(staged: Path) -> None:
    """Ray sends the folder as one uncompressed zip file, in a single request."""
    entries = (path for path in staged.rglob("*") if path.is_file())
    size = sum(path.stat().st_size + _ZIP_ENTRY_BYTES + 2 * len(bytes(path.relative_to(staged))) for path in entries)
    if size + _ZIP_END_BYTES >= _MOST_UPLOAD_BYTES:
        raise InputError(
            f"{show_bytes(size)} of files would be sent, and Ray's dashboard takes {show_bytes(_MOST_UPLOAD_BYTES)}; "
            "put the data on the cluster, and give its absolute path there"
        )


class Jobs:
    def __init__(self, address: str) -> None:
        self._address = address if "://" in address else f"http://{address}"
        if not self._address.startswith(("http://", "https://")):
            raise InputError(
                f"--address {address}: give the URL of the head's dashboard, such as http://127.0.0.1:8265"
            )
        offline.prepare(loopback=True)
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray would prefer them to the address given
            os.environ.pop(name, None)
        if not importlib.util.find_spec("aiohttp"):
            raise InputError("the Jobs API needs more of Ray; install vramsweep with its extra 'cluster'")
        from ray.job_submission import JobSubmissionClient

        with self._explained():
            self._client = JobSubmissionClient(self._address)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise InputError(f"{self._address}: {TOKEN_ADVICE}") from None
        except OSError:
            raise InputError(
                f"no Ray dashboard answers at {self._address}; `ray dashboard CLUSTER.yaml` opens a tunnel to it"
            ) from None
        except (RuntimeError, ValueError) as error:
            raise RunError(f"{self._address}: {str(error).strip().splitlines()[-1]}") from None

    def submit(self, name: str, staged: Path, cwd: str, words: list[str], out: str) -> str:
        """`staged` becomes the job's working directory and holds the package; `cwd` is a folder inside it."""
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        logging.getLogger("ray._private.runtime_env.packaging").setLevel(logging.ERROR)
        job = f"vramsweep-{uuid.uuid4().hex[:8]}"
        command = shlex.join(["python", "-P", "-m", "orchestrator", *words, "--address", "auto", "--out", out])
        with self._explained():
            self._client.submit_job(
                entrypoint=f"mkdir -p {shlex.quote(cwd)} && cd {shlex.quote(cwd)} && exec {command}",
                submission_id=job,
                runtime_env={"working_dir": str(staged)},
                metadata={_OUT: out, _NAME: name},
            )
        return job

    def all(self) -> list[dict[str, Any]]:
        """Our jobs, oldest first."""
        with self._explained():
            jobs = [job for job in self._client.list_jobs() if _OUT in (job.metadata or {})]
        return [
            {
                "job": job.submission_id,
                "sweep": job.metadata[_NAME],
                "state": job.status.value.lower(),
                "exit_code": job.driver_exit_code,
                "started_at": datetime.fromtimestamp((job.start_time or 0) / 1e3, UTC),
                "out": job.metadata[_OUT],
            }
            for job in sorted(jobs, key=lambda job: job.start_time or 0)
        ]

    def find(self, job: str | None) -> dict[str, Any]:
        """The job of that id, or the latest."""
        jobs = {entry["job"]: entry for entry in self.all()}
        if not jobs:
            raise InputError(f"{self._address} has no vramsweep job; `vramsweep cluster submit` starts one")
        if job is not None and job not in jobs:
            raise InputError(f"there is no job '{job}'; {suggest(job, jobs)}")
        return jobs[job] if job else next(reversed(jobs.values()))

    def logs(self, job: str, follow: bool) -> Iterator[str]:
        shown = 0
        while True:
            with self._explained():
                ended = self._client.get_job_status(job).is_terminal()
                text = self._client.get_job_logs(job)
            yield text[shown:]
            shown = len(text)
            if ended or not follow:
                return
            time.sleep(4 * _POLL_SECONDS)

    def stop(self, job: str) -> None:
        with self._explained():
            self._client.stop_job(job)
            self._wait(job)

    def archive(self, out: str) -> bytes:
        """The results folder `out` on the head, as a gzipped tar file."""
        with self._explained():
            job = self._client.submit_job(entrypoint=shlex.join(["python", "-c", _ARCHIVE, out]))
            self._wait(job)
            text = self._client.get_job_logs(job)
            self._client.delete_job(job)
        encoded, whole, _ = text.rpartition(f"\n{_MARK}")[2].partition(".")
        if not whole or f"\n{_MARK}" not in text:
            raise RunError(f"the head could not pack {out}: {text.strip().splitlines()[-1][:300]}")
        return base64.b64decode(encoded)

    def _wait(self, job: str) -> None:
        while not self._client.get_job_status(job).is_terminal():
            time.sleep(_POLL_SECONDS)
