"""One login with the system's ssh, which every step of a command shares."""

import base64
import contextlib
import dataclasses
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from launcher.config.site import Cluster
from launcher.errors import RequestError

LOST = 255
"""ssh's own exit status."""

_SCRIPT = Path(__file__).with_name("login_node.sh")
_START = b"retorta-remote-starts\n"
# Whatever the user's config says, these sessions carry bytes.
_PLAIN_SESSION = ("-T", "-o", "RemoteCommand=none", "-o", "ClearAllForwardings=yes")


class ConnectionLost(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Connection:
    ssh: list[str]
    folder: str

    def run(self, function: str, *arguments: str) -> None:
        with self.call(function, *arguments) as call:
            call.finish()

    @contextlib.contextmanager
    def call(self, function: str, *arguments: str) -> Iterator["Call"]:
        """Start a function of login_node.sh. Its stderr is ours."""
        words = shlex.join([function, *arguments])
        script = f"{_SCRIPT.read_text()}\nenter {shlex.quote(self.folder)}\necho {_START.decode()}{words}"
        # A login shell has Slurm on its path. The user's own shell may be csh, which reads few quotings as bash does.
        encoded = base64.b64encode(script.encode(errors="surrogateescape")).decode()
        command = f"bash -lc 'eval \"$(echo {encoded} | base64 -d)\"'"
        with subprocess.Popen([*self.ssh, command], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdin and process.stdout  # noqa: PT018
            call = Call(process, process.stdin, process.stdout)
            try:
                # What a profile prints comes first, and is not for us.
                if not any(line.endswith(_START) for line in process.stdout):
                    call.finish()
                    raise ConnectionLost
                yield call
            except BrokenPipeError:
                if process.poll() is None and function != "receive":
                    raise  # it is our own stdout that has closed
                call.finish()
                raise ConnectionLost from None
            finally:
                process.terminate()
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.close()


class Refused(Exception):
    """The login node has said why, on stderr."""


@dataclasses.dataclass(frozen=True)
class Call:
    process: "subprocess.Popen[bytes]"
    stdin: IO[bytes]
    stdout: IO[bytes]

    def status(self) -> int:
        if (status := self.process.wait()) == LOST or status < 0:
            raise ConnectionLost
        return status

    def finish(self) -> None:
        if self.status():
            raise Refused


@contextlib.contextmanager
def connect(cluster: Cluster, folder: str) -> Iterator[Connection]:
    if not shutil.which("ssh"):
        raise RequestError("--remote needs the program ssh: install OpenSSH's client.")
    assert cluster.login
    host = _address(cluster.login, cluster.user)
    settings = _settings_for(host)
    if "controlpath" in settings and not _quietly("ssh", "-O", "check", host).returncode:
        yield Connection(["ssh", *_PLAIN_SESSION, host], folder)  # the user keeps a login open
        return
    options = ["-M", "-o", "ControlPersist=no"]
    if cluster.gate and not settings.keys() & {"proxyjump", "proxycommand"}:
        options += ["-J", _address(cluster.gate, cluster.user).removeprefix("ssh://")]
    if settings.get("serveraliveinterval") == "0":
        options += ["-o", "ServerAliveInterval=15"]  # or a dead link would go unnoticed
    # Not the usual temporary folder, whose path on macOS is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="retorta-", dir="/tmp") as private:
        shared = ["ssh", *_PLAIN_SESSION, "-S", f"{private}/ssh"]
        with _master([*shared, *options, host], cluster):
            # Should the login be lost, a step fails rather than log in again.
            yield Connection([*shared, "-o", "ControlMaster=no", "-o", "ProxyCommand=false", "-q", host], folder)


@contextlib.contextmanager
def _master(ssh: list[str], cluster: Cluster) -> Iterator[None]:
    """It lasts as long as its stdin, so it cannot outlive this process. It survives Ctrl-C, to pass that on."""
    options: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    ignore_interrupts = lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)  # noqa: E731
    with subprocess.Popen(
        [*ssh, f"echo {_START.decode().strip()}; cat"], preexec_fn=ignore_interrupts, **options
    ) as master:
        try:
            assert master.stdout
            if not any(line.endswith(_START) for line in master.stdout):
                way = f" through {cluster.gate}" if "-J" in ssh else ""
                fix = "cluster.user=NAME sets your name there" + (
                    ", and cluster.gate=null skips the gate" if way else ""
                )
                raise RequestError(f"ssh did not log in to {cluster.login}{way}, for the reason above: {fix}.")
            yield
        finally:
            master.terminate()


def _address(host: str, user: str | None) -> str:
    address = f"{user}@{host}" if user and "@" not in host else host
    return f"ssh://{address}" if ":" in host else address


def _settings_for(host: str) -> dict[str, str]:
    """What the user's ssh config makes of it. Nothing is contacted."""
    lines = _quietly("ssh", "-G", host).stdout.splitlines()
    return {key: value for key, _, value in (line.partition(" ") for line in lines) if value != "none"}


def _quietly(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
