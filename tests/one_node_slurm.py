"""A real Slurm of one node, in a network namespace that has only loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
from support import wait_for, write

# The node claims what the script asks for, and its GPU is a device that every machine has.
SLURM_CONF = """
    ClusterName=test
    SlurmctldHost={host}(127.0.0.1)
    SlurmUser=root
    AuthInfo=socket={folder}/munge.socket
    StateSaveLocation={folder}/state
    SlurmdSpoolDir={folder}/spool
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/slurmd.pid
    SlurmctldLogFile={folder}/slurmctld.log
    SlurmdLogFile={folder}/slurmd.log
    MailProg=/bin/true
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    SelectType=select/cons_tres
    SchedulerParameters=batch_sched_delay=0
    SlurmdParameters=config_overrides
    GresTypes=gpu
    FirstJobId={first_job}
    NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=40000 Gres=gpu:1
    PartitionName=gpu Nodes=ALL Default=YES
"""
# Its processes have a namespace too, so that all end when this shell's input closes, however the tests end.
_NAMESPACE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "bash", "-ec"]
# With 127.0.0.1 alone, glibc takes the machine to have no IPv4, and resolves nothing for Slurm.
_NAMESPACE.append("ip link set lo up; ip address add 127.0.0.2/8 dev lo; echo; read")


def why_unavailable():
    if missing := [name for name in ("munged", "slurmctld", "slurmd", "ip", "nsenter") if not shutil.which(name)]:
        return f"it needs {', '.join(missing)}: install slurm-wlm, munge and iproute2"
    if os.geteuid() != 0:
        return "Slurm's daemons need root"
    if subprocess.run(_NAMESPACE, input=b"\n", capture_output=True).returncode:
        return "a network namespace cannot be made here"
    return None


class Slurm:
    def __init__(self, folder, shell):
        self._enter = ["nsenter", f"--target={shell}", "--net", "--pid", "--mount", f"--wd={os.getcwd()}"]
        self._enter += ["env", f"SLURM_CONF={folder}/slurm.conf"]

    def start(self, *command):
        return subprocess.Popen([*self._enter, *command], stdin=subprocess.DEVNULL)

    def run(self, *command, env=None, check=True):
        done = subprocess.run([*self._enter, *command], env=env, capture_output=True, text=True, timeout=300)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def ended_as(self, job):
        """Waits until nothing of the job is left."""
        wait_for(lambda: not self.run("squeue", "--noheader"))
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")


@contextlib.contextmanager
def one_node_slurm():
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        host = socket.gethostname().partition(".")[0]
        # The job's id names a folder in /tmp, which another run of the tests must not share.
        write(f"{folder}/slurm.conf", SLURM_CONF.format(host=host, folder=folder, first_job=10 * os.getpid()))
        write(f"{folder}/gres.conf", "Name=gpu File=/dev/zero\n")
        write(f"{folder}/munge.key", os.urandom(32).hex()).chmod(0o600)
        daemons = stack.enter_context(contextlib.ExitStack())  # they are waited for once the namespace has ended
        holder = stack.enter_context(subprocess.Popen(_NAMESPACE, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline()
        slurm = Slurm(folder, psutil.Process(holder.pid).children()[0].pid)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        daemons.enter_context(slurm.start("munged", "-F", "--force", f"--socket={folder}/munge.socket", *files))
        wait_for(Path(folder, "munge.socket").exists)
        for name in ("slurmctld", "slurmd"):
            daemons.enter_context(slurm.start(name, "-D"))
        wait_for(lambda: slurm.run("sinfo", "--noheader", "--format=%T", check=False) == "idle")
        yield slurm
