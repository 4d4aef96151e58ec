"""`python -m launcher` in a process that is forked from one with the imports done, which are most of a command."""

import atexit
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_")


def read_at_start(environment):
    """The variables that come too late for a forked process."""
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


def run(words, folder, environment, timeout):
    """As `subprocess.run` would, with the output captured as text."""
    server = _server(json.dumps(read_at_start(environment), sort_keys=True))
    with tempfile.TemporaryDirectory() as outputs:
        print(json.dumps([words, str(folder), environment, outputs, timeout]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(words, status, *(Path(outputs, name).read_text() for name in "12"))


@functools.cache
def _server(variables):
    environment = os.environ | json.loads(variables)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    server = subprocess.Popen([sys.executable, "-P", __file__], cwd="/", env=environment, **pipes)
    atexit.register(server.stdin.close)
    return server


def _serve():
    """Return a request, in the process that was forked for it."""
    for module in pkgutil.walk_packages(importlib.import_module("launcher").__path__, "launcher."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    # The first call builds Hydra's parser and loads chardet's tables.
    importlib.import_module("launcher.config.compose").compose(["job=distill"])
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def _become_command(words, folder, environment, outputs, timeout):
    for number, path in enumerate([os.devnull, f"{outputs}/1", f"{outputs}/2"]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path.insert(0, folder)
    sys.argv[1:] = words
    signal.alarm(timeout)
    runpy.run_module("launcher", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become_command(*_serve())
