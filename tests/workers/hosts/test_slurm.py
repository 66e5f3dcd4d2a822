"""The batch script in docs/torchrun.md, on a real Slurm whose nodes are the test hosts."""

import getpass
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.hosts import REPOSITORY, Hosts, has_namespaces
from tests.support.runs import Run, flags, wait_until

# Nothing outside the hosts' own network can reach these daemons, so they need no authentication.
CONFIGURATION = """\
ClusterName=test
SlurmctldHost={head.name}({head.address})
SlurmUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
KillWait=120
SlurmdTimeout=0
MessageTimeout=60
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName={head.name} NodeAddr={head.address} CPUs=1
NodeName={other.name} NodeAddr={other.address} CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def documented_script(command):
    """The script as it is printed, but for its hardware and its last line."""
    page = (REPOSITORY / "docs" / "torchrun.md").read_text()
    script = re.search(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", page, re.DOTALL)[1]
    for printed, here in {
        "--gpus-per-node=4 --cpus-per-task=32": "--cpus-per-task=1",
        "--nproc-per-node 4": "--nproc-per-node 1",
        "-m isotrain train recipe.yaml --output-dir /mnt/shared/run": shlex.join(map(str, command)),
    }.items():
        assert printed in script
        script = script.replace(printed, here)
    return script


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("slurmd"), reason="needs slurmctld, slurmd and slurm-client")
def test_a_batch_job_outlives_a_lost_worker_and_a_requeue(options, gate, alone, tmp_path):
    if not has_namespaces():
        pytest.skip("Slurm needs hosts with their own names")
    run = Run(options["output_dir"])
    with Hosts(2) as hosts:
        head, other = hosts
        values = {"head": head, "other": other, "folder": tmp_path, "user": getpass.getuser()}
        (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(**values))
        (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 needs systemd.
        path = f"{Path(sys.executable).parent}:{head.environment()['PATH']}"
        variables = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": path}

        def slurm(*words):
            program = head.start(*words, **variables)
            assert program.wait() == 0
            return program.output.strip()

        controller = head.start("slurmctld", "-D", **variables)
        for host in hosts:
            host.start("slurmd", "-D", **variables)
        script = documented_script([*gate.command, "train", *flags(options)])
        (head.folder / "job.sh").write_text(script)
        log = f"--output={tmp_path / 'job.log'}"
        job = slurm("sbatch", "--parsable", log, "job.sh").splitlines()[-1]
        gate.run_to(4, 2, controller)
        gate.worker_on(other).kill()
        wait_until(lambda: len(run.record["layouts"]) == 2, controller)

        gate.run_to(9, 2, controller)
        slurm("scontrol", "requeue", job)
        wait_until(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", job))
        saved = run.saved_steps[-1]  # Without the signal, the next save would be after step 12.
        assert (run.record["status"], saved) in [("stopped", 10), ("stopped", 11)]
        gate.open_to(1000)
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        wait_until(lambda: run.record["status"] == "finished", controller, seconds=600)
        wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job))
    assert [layout["first_step"] for layout in run.record["layouts"]] == [1, 4, saved + 1]
    assert (run.steps, run.model_bytes) == (alone.steps, alone.model_bytes)
