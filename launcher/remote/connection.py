"""One login with the system's ssh, which every step of a command shares, and the commands after it."""

import base64
import contextlib
import dataclasses
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from launcher import files
from launcher.config.site import Cluster
from launcher.config.units import parse_seconds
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


def connect(cluster: Cluster, folder: str) -> Connection:
    if not shutil.which("ssh"):
        raise RequestError("--remote needs the program ssh: install OpenSSH's client.")
    assert cluster.login
    host = _address(cluster.login, cluster.user)
    settings = _settings_for(host)
    if "controlpath" in settings and not _quietly("ssh", "-O", "check", host).returncode:
        return Connection(["ssh", *_PLAIN_SESSION, host], folder)  # the user keeps a login open
    gate = None if settings.keys() & {"proxyjump", "proxycommand"} else cluster.gate
    way = hashlib.sha256(repr((settings, gate)).encode()).hexdigest()[:16]
    socket = _private_folder() / way
    if _quietly("ssh", "-S", str(socket), "-O", "check", host).returncode:
        _log_in(cluster, host, gate, socket, settings)
    # Should the login be lost, a step fails rather than log in again.
    shared = "-S", str(socket), "-o", "ControlMaster=no", "-o", "ProxyCommand=false", "-q"
    return Connection(["ssh", *_PLAIN_SESSION, *shared, host], folder)


def _log_in(cluster: Cluster, host: str, gate: str | None, socket: Path, settings: dict[str, str]) -> None:
    """ssh goes to the background, and ends by itself once it has been idle for `keep_login`."""
    options = [
        "-M",
        "-S",
        str(socket),
        "-o",
        f"ControlPersist={parse_seconds(cluster.keep_login, 'cluster.keep_login')}",
    ]
    gate_log = socket.with_suffix(".log")  # a lasting ssh discards what its jump has to say
    if gate:
        options += ["-o", f"ProxyCommand=ssh -E {gate_log} -W '[%h]:%p' {_address(gate, cluster.user)}"]
    if settings.get("serveraliveinterval") == "0":
        options += ["-o", "ServerAliveInterval=15"]  # or a dead link would go unnoticed
    for leftover in (socket, gate_log):
        leftover.unlink(missing_ok=True)
    command = ["ssh", *_PLAIN_SESSION, *options, host, "true"]
    quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    if subprocess.run(command, preexec_fn=_outlive_terminal, **quiet).returncode == LOST:
        print(files.read_tail(gate_log, 2000), end="", file=sys.stderr)
        fix = "cluster.user=NAME sets your name there" + ", and cluster.gate=null skips the gate" * bool(gate)
        way = f" through {gate}" if gate else ""
        raise RequestError(f"ssh did not log in to {cluster.login}{way}, for the reason above: {fix}.")
    if sys.stderr.isatty():
        print(f"Logged in to {cluster.login}, until {cluster.keep_login} after the last command.", file=sys.stderr)


def _outlive_terminal() -> None:
    """The jump stays in this process group, and must survive Ctrl-C in order to pass it on."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def _private_folder() -> Path:
    """Whoever can open a socket in it is logged in. The usual temporary folder's path is too long on macOS."""
    folder = Path(f"/tmp/retorta-ssh-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise RequestError(f"{folder} is not yours alone, so a login cannot be kept there: remove it.")
    return folder


def _address(host: str, user: str | None) -> str:
    address = f"{user}@{host}" if user and "@" not in host else host
    return f"ssh://{address}" if ":" in host else address


def _settings_for(host: str) -> dict[str, str]:
    """What the user's ssh config makes of it. Nothing is contacted."""
    lines = _quietly("ssh", "-G", host).stdout.splitlines()
    return {key: value for key, _, value in (line.partition(" ") for line in lines) if value != "none"}


def _quietly(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
