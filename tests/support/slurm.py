"""A real Slurm of one node, run from a scratch folder on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

FOR_SLURM = "a Slurm cluster"  # in the comment that opens each block of the docs that is run on it
HOW_TO_INSTALL = "needs Slurm: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge"
N_CPUS, N_GPUS, MEBIBYTES = 2, 4, 8000
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
_PATH = f"{os.environ['PATH']}:/usr/sbin"

# Jobs are not bound to cores, as on many clusters, and one that passes its memory is killed.
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=OverMemoryKill
JobAcctGatherFrequency=task=1
KillWait=2
ReturnToService=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory={mebibytes} Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def is_installed():
    return all(shutil.which(program, path=_PATH) for program in _PROGRAMS)


class Slurm:
    def __init__(self, environment):
        self.environment = environment

    def run(self, *command, folder=None):
        done = subprocess.run(list(map(str, command)), cwd=folder, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def submit(self, script, folder, *flags):
        """Returns the job's number. The flags override the script's own."""
        (folder / "job.sh").write_text(script)
        return self.run("sbatch", "--parsable", "--open-mode=append", *flags, "job.sh", folder=folder)

    def states(self, job):
        """Of the job, or of each task of an array."""
        return self.run("squeue", "--noheader", "--states=all", "--array", "--format=%T", "--jobs", job).split()

    def final_states(self, job):
        wait_until(lambda: not {"PENDING", "RUNNING", "COMPLETING"} & set(self.states(job)))
        return self.states(job)


@contextmanager
def running_slurm():
    # A short path, since that of a socket is limited to about 100 characters.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as running:
        folder = Path(name)
        _write_config(folder)
        slurm = Slurm({**os.environ, "PATH": _PATH, "SLURM_CONF": str(folder / "slurm.conf")})

        def start(*command):
            log = running.enter_context(open(folder / f"{command[0]}.log", "w"))
            process = running.enter_context(subprocess.Popen(command, env=slurm.environment, stdout=log, stderr=log))
            running.callback(process.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%T") == "idle", 60)
        running.callback(wait_until, lambda: not slurm.run("squeue", "--noheader"), 60)
        running.callback(slurm.run, "scancel", "--partition=all")
        yield slurm


def wait_until(holds, seconds=400):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def _write_config(folder):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [listener.getsockname()[1] for listener in (one, other)]
    host = socket.gethostname().split(".")[0]
    sizes = {"cpus": N_CPUS, "gpus": N_GPUS, "mebibytes": MEBIBYTES}
    config = _CONFIG.format(host=host, ports=ports, folder=folder, user=getpass.getuser(), **sizes)
    (folder / "slurm.conf").write_text(config)
    # Empty files stand for the GPUs, so that Slurm takes the docs' requests for them.
    for number in range(N_GPUS):
        (folder / f"gpu{number}").touch()
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{N_GPUS - 1}]\n")
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
