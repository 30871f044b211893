"""Contenders in processes of their own, so that they compile side by side and are then timed one at a time."""

import contextlib
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parent.parent
# For `figures.json` and each contender's log.
RESULTS = Path(os.environ.get("DRGRPO_BENCH_RESULTS", ROOT / ".benchmarks"))
# Seconds that a set-up or a run may take. A contender that hangs must not cost the others their turns.
PATIENCE = float(os.environ.get("DRGRPO_BENCH_PATIENCE", 1800))
_LOG_TAIL = 6000
_CACHES = "DRGRPO_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUTE_DSL_CACHE_DIR", "CUDA_CACHE_PATH"


def caches_in(folder):
    """The environment of a process that finds no build but those in `folder`."""
    folder.mkdir(exist_ok=True)
    return dict.fromkeys(_CACHES, str(folder.resolve()))


def serve(descriptor):
    """The contender's side. Each reply is a result and an error, of which one is None."""
    connection = multiprocessing.connection.Connection(descriptor)

    def reply(result):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        connection.send((result, None))

    try:
        make, arguments, warm_ups = connection.recv()
        run = make(*arguments)
        for _ in range(warm_ups):
            run()
        reply(None)
    except Exception:
        traceback.print_exc()
        return connection.close()
    while True:
        arguments = connection.recv()
        try:
            reply(run(*arguments))
        except Exception:
            connection.send((None, traceback.format_exc()))


class Contender:
    """`make(*arguments)` gives the function to time. What that returns comes back, so it should be small."""

    def __init__(self, make, *arguments, warm_ups=2, environment=None):
        # The contenders already fill the cores, so each compiles on one.
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | os.environ | (environment or {})
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), environment.get("PYTHONPATH"))))
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-u", "-c", f"from bench.harness import serve; serve({theirs.fileno()})"]
        RESULTS.mkdir(parents=True, exist_ok=True)
        name = "-".join(map(str, (make.__name__, *arguments, "")))
        with theirs, tempfile.NamedTemporaryFile(prefix=name, suffix=".log", dir=RESULTS, delete=False) as log:
            self._process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdout=log, stderr=log
            )
        self._connection.send((make, arguments, warm_ups))
        self._log, self._started = Path(log.name), time.monotonic()
        self._is_warm, self._end = False, None

    def wait(self):
        """Until it is warm or has failed. A failure is raised by `run`, so that it costs no other's figures."""
        if not self._is_warm:
            self._receive(self._started + PATIENCE - time.monotonic())
            self._is_warm = True

    def run(self, *arguments):
        self.wait()
        with contextlib.suppress(BrokenPipeError):
            self._connection.send(arguments)
        result, error = self._receive(PATIENCE)
        if error:
            log = self._log.read_text(errors="replace")[-_LOG_TAIL:]
            raise RuntimeError(f"the contender failed: {error}\nThe end of {self._log}:\n{log}")
        return result

    def close(self):
        """With its own processes, which hold the card's memory until they are gone."""
        if self._process.poll() is not None:
            return
        children = psutil.Process(self._process.pid).children(recursive=True)
        for process in (self._process, *children):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        psutil.wait_procs(children, timeout=3)

    def _receive(self, seconds):
        if self._end is None:
            try:
                if self._connection.poll(max(seconds, 0)):
                    return self._connection.recv()
                self._end = f"it gave no answer in {PATIENCE:g} s (DRGRPO_BENCH_PATIENCE)"
            except (EOFError, ConnectionResetError):
                self._end = "it stopped"
            self.close()
        return None, self._end


@contextlib.contextmanager
def side_by_side(recipes):
    """From {name: (make, *arguments)} to {name: contender}, all of them warm."""
    with contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(contextlib.closing(Contender(*x))) for name, x in recipes.items()}
        for contender in contenders.values():
            contender.wait()
        yield contenders


def selected(request, recipes):
    """The recipes that this module's selected tests name in their `name` parameter."""
    items = [item for item in request.session.items if item.module is request.module and hasattr(item, "callspec")]
    names = {item.callspec.params.get("name") for item in items}
    return {name: recipe for name, recipe in recipes.items() if name in names}
