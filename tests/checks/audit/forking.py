"""Starts the audit's workers by forking a process that has already imported the libraries.

Only the imports are saved: each worker runs the product's own program from its beginning.
"""

import json
import os
import subprocess
import sys
import threading
import traceback

_LIBRARIES = """
import isotrain.checks.audit.observing.process
import torch._dynamo, torch.distributed.tensor
import accelerate, lightning
from transformers import BertForSequenceClassification, LlamaForCausalLM, Trainer
"""


class ForkServer:
    def __init__(self):
        from isotrain.checks.audit.passes import ENVIRONMENT

        self._server = subprocess.Popen(
            [sys.executable, "-u", "-P", __file__],
            env=os.environ | ENVIRONMENT | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._asking = threading.Lock()

    def start(self, assignment, environment, cwd, log):
        return _Forked(self, self.ask("start", str(assignment), environment, str(cwd), str(log)))

    def ask(self, *request):
        with self._asking:
            print(json.dumps(request), file=self._server.stdin, flush=True)
            return json.loads(self._server.stdout.readline())

    def close(self):
        self._server.communicate()


class _Forked:
    def __init__(self, server, pid):
        self._server, self.pid, self._status = server, pid, None

    def poll(self, options=os.WNOHANG):
        if self._status is None:
            self._status = self._server.ask("wait", self.pid, options)
        return self._status

    def wait(self):
        return self.poll(0)


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    exec(_LIBRARIES)
    import gc

    gc.freeze()
    for line in sys.stdin:
        kind, *details = json.loads(line)
        if kind == "wait":
            pid, status = os.waitpid(*details)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            try:
                answers.close()
                _work(*details)
            finally:
                traceback.print_exc()
                os._exit(1)
        print(json.dumps(answer), file=answers, flush=True)


def _work(assignment, environment, cwd, log):
    import tempfile

    import numpy as np
    import torch

    from isotrain.checks.audit.observing.process import main

    os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), output, output]):
        os.dup2(source, target)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    # As in a new process. Python reseeds its own generator.
    np.random.seed()
    torch.default_generator.seed()
    main(assignment)


if __name__ == "__main__":
    _serve()
