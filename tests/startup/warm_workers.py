"""Workers for tests of what runs produce, forked from a process that has imported torch and transformers.

The supervisor or Slurm starts a worker as ever. That process hands its arguments, variables, streams and signals to
the fork, which runs the frozen code. Slurm cannot see the fork, so no test of kills or memory limits may use this.

    python warm_workers.py SOCKET
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
from pathlib import Path


def preload():
    """What every training job needs of other libraries."""
    from launcher.node.libraries import set_library_defaults

    gc.disable()
    set_library_defaults()
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "t5", "bert")]
    for name in ("peft", "bitsandbytes", "torch.distributed.fsdp", "torch.distributed.checkpoint", *models):
        importlib.import_module(name)
    # Its first call compiles a thousand patterns.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("gpt2")
    gc.freeze()  # or each collection in a fork would copy all of it
    gc.enable()


def hand_over(address):
    """In the worker that was started: end as its fork does."""
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.connect(address)
    request = json.dumps([sys.orig_argv, str(Path.cwd()), sys.path, dict(os.environ)])
    socket.send_fds(line, [request.encode()], [0, 1, 2])
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: line.send(bytes([number])))
    os._exit(int(line.recv(16)))


def _serve(address):
    """Return a worker's line, in a process that was forked for it."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    preload()
    for name in [name for name in sys.modules if name.partition(".")[0] == "launcher"]:
        del sys.modules[name]
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        line, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return line
        line.close()


def _watch(line, worker):
    def pass_on_signals():
        while number := line.recv(1):
            os.kill(worker, number[0])
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=pass_on_signals, daemon=True).start()
    line.send(str(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])).encode())
    os._exit(0)


def _become_worker(line):
    request, streams, *_ = socket.recv_fds(line, 2**18, 3)
    os.setsid()
    if worker := os.fork():
        _watch(line, worker)
    (_, _, module, *arguments), folder, path, environment = json.loads(request)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:], sys.argv[1:] = [folder, *path], arguments
    if "MISHAPS" in environment:
        importlib.import_module("mishaps")
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become_worker(_serve(sys.argv[1]))
