"""A one-node Ray for this run alone, which stays on loopback and dies with the driver.

A child process, the keeper, starts Ray. If the driver called `ray.init()`, Ctrl-C would reach Ray,
the driver would leave its process group on a Mac, and the whole program would need a false HOME.
"""

import contextlib
import os
import secrets
import select
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from isotrain.errors import RunError
from isotrain.workers.machine import LOOPBACK_COLLECTIVES

# Ray puts sockets about 67 characters below its folder, and a Mac allows such a path 103.
_LONGEST_TEMP_DIR = 14
_START_SECONDS = 180


def make_scratch() -> Path:
    short_enough = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_DIR
    return Path(tempfile.mkdtemp(prefix="isotrain-", dir=None if short_enough else "/tmp"))


def loopback_environment(scratch: Path) -> dict[str, str]:
    """The variables under which Ray listens on loopback only and sends nothing off the machine."""
    home = scratch / "home"
    home.mkdir(exist_ok=True)
    # Without this file, Ray asks cloud metadata services where it is, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **LOOPBACK_COLLECTIVES,
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # Where `pip install --user` put Ray.
        "AWS_EC2_METADATA_DISABLED": "true",
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray can send a report even when usage stats are off, so give it an unusable URL.
        "RAY_USAGE_STATS_REPORT_URL": "disabled://none",
        # Despite its name, this makes the node's address loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


class PrivateNode:
    """Starts in the background, so that the driver can read its data meanwhile."""

    def __init__(self, cpus: int) -> None:
        self.scratch = make_scratch()
        self.driver_environment = {
            # Other users of this machine can reach loopback; the token keeps them out.
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Ray Data collects usage in the driver, where it polls Prometheus's port until exit.
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self.worker_environment = {
            "HOME": str(Path.home()),
            "AWS_EC2_METADATA_DISABLED": os.environ.get("AWS_EC2_METADATA_DISABLED", "false"),
        }
        environment = {
            **os.environ,
            **loopback_environment(self.scratch),
            **self.driver_environment,
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            # Prestarted workers would go unused, as they lack `worker_environment`.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # By default Ray's workers give way to every other process, and each step then waits
            # for the worker that gave way most.
            "RAY_worker_niceness": "0",
            # Only a dashboard would read these, and collecting them takes time from the workers.
            "RAY_task_events_report_interval_ms": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_event_stats": "0",
        }
        with (self.scratch / "keeper.log").open("wb") as log:
            self._log = Path(log.name).open(errors="replace")  # noqa: SIM115 - outlives scratch
            self._keeper = subprocess.Popen(
                [sys.executable, "-m", __name__, str(self.scratch), str(cpus), str(os.getpid())],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def wait_for_address(self) -> str:
        assert self._keeper.stdout
        if select.select([self._keeper.stdout], [], [], _START_SECONDS)[0] and (
            address := self._keeper.stdout.readline().strip()
        ):
            return str(address)
        raise RunError(
            "Ray did not start on this machine. Use --launcher local, or see Ray's last output:\n"
            + self._log.read()[-2000:]
        )

    def close(self) -> None:
        with self._keeper, self._log:  # Closes the keeper's stdin, and waits for it.
            pass
        shutil.rmtree(self.scratch, ignore_errors=True)


def _keep(scratch: Path, cpus: int, driver: int) -> None:
    def follow_driver() -> None:
        # A process that the driver forked can keep stdin open after the driver's death.
        while os.getppid() == driver and not select.select([sys.stdin], [], [], 0.5)[0]:
            pass
        _end_everything(scratch)

    threading.Thread(target=follow_driver, daemon=True).start()
    to_driver = os.dup(1)
    os.dup2(2, 1)
    try:
        import ray

        ray.init("local", num_cpus=cpus, include_dashboard=False, log_to_driver=False)
        os.write(to_driver, f"{ray.get_runtime_context().gcs_address}\n".encode())
        threading.Event().wait()
    except Exception as error:
        print(repr(error), file=sys.stderr, flush=True)
    finally:
        _end_everything(scratch)


def _end_everything(scratch: Path) -> None:
    # Ray's workers have their own process groups, so `killpg` alone would miss them.
    descendants = psutil.Process().children(recursive=True)
    for process in reversed(descendants):
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(descendants, timeout=1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
