"""Real ranks over gloo that start at once, since they are forked from a process that has imported torch."""

import multiprocessing
import os
import socket
import sys
import traceback
from multiprocessing import forkserver
from unittest import mock

from launcher.errors import Stopped
from launcher.runtime import worker
from launcher.runtime.diagnosis import diagnose_error
from launcher.runtime.job import Job
from launcher.runtime.ranks import Rank
from support import ROOT

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["warmed_up"])


def on_ranks(count, work, *arguments):
    """What `work(rank, *arguments)` returns or raises on each rank."""
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path])):
        forkserver.ensure_running()  # which would not look where pytest does, and might find another checkout
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        pipes, port = [_FORKS.Pipe(duplex=False) for _ in range(count)], reservation.getsockname()[1]
        processes = [
            _FORKS.Process(target=_answer, args=(sender, port, work, Rank(number, number, count, count), arguments))
            for number, (_, sender) in enumerate(pipes)
        ]
        try:
            for process, (_, sender) in zip(processes, pipes, strict=True):
                process.start()
                sender.close()
            return [_receive(receiver) for receiver, _ in pipes]
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
                process.join()


def run_ranks(run, count, stop_at=None, before=None):
    """One attempt, which raises what ended it. Each rank first calls `before` with its number."""
    ends = on_ranks(count, _execute, run, stop_at, before)
    if errors := [end for end in ends if end and not isinstance(end, Stopped)]:
        raise min(errors, key=lambda error: diagnose_error(error, count).fault == "lost_contact")
    assert len(set(map(type, ends))) == 1, "only some of the ranks stopped"
    if ends[0]:
        raise Stopped


def _receive(receiver):
    assert receiver.poll(240), "the ranks are deadlocked"
    try:
        return receiver.recv()
    except EOFError:
        return ChildProcessError("a rank died")


def _answer(sender, port, work, rank, arguments):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    try:
        sender.send(work(rank, *arguments))
    except Exception as error:
        error.add_note(f"On rank {rank.number}: {traceback.format_exc()}")
        sender.send(error)
    os._exit(0)


def _execute(rank, run, stop_at, before):
    progress = Job.progress

    def ask_last_rank_to_stop(job, step, *args, **options):
        if step == stop_at and rank.number == rank.world_size - 1:
            Job.stop_requested = True  # as when NFS shows the file to one node first
        return progress(job, step, *args, **options)

    Job.progress = ask_last_rank_to_stop
    if before:
        before(rank.number)
    worker.execute(run, rank)
