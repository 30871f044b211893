"""New processes that start at once, as forks of one that has paid for the imports.

They see no GPU, and Triton's interpreter is off. They share a hash seed, so a test of start-up, or of what must agree
between any two processes, takes `training.start`.
"""

import functools
import multiprocessing
import os
import sys
import tempfile
from multiprocessing import forkserver
from unittest import mock

IMPORTED = ["pytest", "peft", "drgrpo.train.trainer", "tests.training"]
# A process that forks must start neither threads nor the CUDA driver.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
ENVIRONMENT |= {"TRITON_INTERPRET": "0", "HF_HUB_OFFLINE": "1"}
SECONDS = 300


@functools.cache
def context():
    forkserver.set_forkserver_preload(IMPORTED)
    with mock.patch.dict(os.environ, ENVIRONMENT, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path))):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def output_of(function, *arguments, folder=".", **environment):
    """What it prints in a new process, where it must succeed."""
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
        call = function, arguments, folder, environment, output.name, errors.name
        (process := context().Process(target=_call, args=call)).start()
        try:
            process.join(SECONDS)
            assert process.exitcode == 0, f"exit status {process.exitcode}:\n{errors.read()}"
        finally:
            process.kill()
        return output.read()


def _call(function, arguments, folder, environment, *logs):
    os.chdir(folder)
    os.environ.update(environment)
    for log, stream in zip(logs, (sys.stdout, sys.stderr), strict=True):
        os.dup2(os.open(log, os.O_WRONLY), stream.fileno())
    function(*arguments)
