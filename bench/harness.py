"""Contenders in processes of their own, so that they compile side by side and are then timed one at a time."""

import contextlib
import multiprocessing
import os
import traceback

import torch


def _serve(connection, make, arguments, warm_ups, environment):
    os.environ.update(environment)

    def finished(result):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return result

    try:
        run = make(*arguments)
        for _ in range(warm_ups):
            run()
        connection.send((finished(None), None))
        while connection.recv():
            connection.send((finished(run()), None))
    except Exception:
        connection.send((None, traceback.format_exc()))


class Contender:
    """`make(*arguments)` gives the function to time. What that returns comes back, so it should be small."""

    def __init__(self, make, *arguments, warm_ups=2, environment=None):
        # The contenders already fill the cores. Inductor reads this as a process starts.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, arguments, warm_ups, environment or {}))
        self._process.start()
        theirs.close()
        self._is_warm = False

    def wait(self):
        """Until it is warm or has failed. A failure is raised by `run`, so that it costs no other's figures."""
        if not self._is_warm:
            self._connection.poll(None)

    def run(self):
        if not self._is_warm:
            self._receive()
            self._is_warm = True
        self._connection.send(True)
        return self._receive()

    def close(self):
        self._process.kill()
        self._process.join()

    def _receive(self):
        result, error = self._connection.recv()
        if error:
            raise RuntimeError(f"the contender failed:\n{error}")
        return result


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
