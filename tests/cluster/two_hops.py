"""A gate and a login node: two sshds on loopback, with keys and a client config of their own."""

import contextlib
import dataclasses
import getpass
import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import psutil

from support import missing, wait_until


@dataclasses.dataclass
class Hops:
    folder: Path
    servers: dict

    def path_with_ssh(self):
        return f"{self.folder / 'bin'}:{os.environ['PATH']}"

    def logins(self, name):
        return (self.folder / f"{name}.log").read_text().count("Accepted publickey")

    def drop_connections(self):
        for session in psutil.Process(self.servers["gate"].pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                session.kill()


def _name_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name()
    return ""


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def two_hops(folder, gate, login, variables, user=None, wrapper=()):
    """`gate` and `login` are the names that the client's config leads there. It leads every other name to loopback.

    `variables` are those of a session, with its HOME. The servers run under `wrapper`, as `user`: a name and an id.
    """
    if not (sshd := shutil.which("sshd", path="/usr/sbin:/usr/bin")) or not shutil.which("ssh"):
        missing("OpenSSH is not installed: `sudo apt-get install openssh-client openssh-server` gets it")
    if os.geteuid() == 0 and not user:
        Path("/run/sshd").mkdir(exist_ok=True)  # as root, sshd does not start without it
    (folder / "bin").mkdir(parents=True)
    ports = {"gate": _free_port(), "login": _free_port()}
    for name in ("user", *ports):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / f"{name}.key"], check=True)
    settings = {
        "gate": f"PermitOpen 127.0.0.1:{ports['login']}\nMaxSessions 0",
        "login": "DisableForwarding yes\nSetEnv " + " ".join(f'"{name}={text}"' for name, text in variables.items()),
    }
    for name, port in ports.items():
        (folder / f"{name}.conf").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/{name}.key\nAuthorizedKeysFile {folder}/user.key.pub\n"
            f"PidFile none\nStrictModes no\nPermitUserRC no\nAuthenticationMethods publickey\n{settings[name]}\n"
        )
        if user:
            shutil.chown(folder / f"{name}.key", user[1])
        with (folder / "known_hosts").open("a") as known:
            known.write(f"[127.0.0.1]:{port} {(folder / f'{name}.key.pub').read_text()}")
    account = user[0] if user else getpass.getuser()
    (folder / "config").write_text(
        f"Host {gate}\n  Port {ports['gate']}\nHost {login}\n  Port {ports['login']}\n"
        f"Host *\n  HostName 127.0.0.1\n  Port {ports['gate']}\n  User {account}\n  BatchMode yes\n"
        f"  IdentityFile {folder}/user.key\n  IdentitiesOnly yes\n  IdentityAgent none\n"
        f"  UserKnownHostsFile {folder}/known_hosts\n  StrictHostKeyChecking yes\n  UpdateHostKeys no\n"
    )
    # ssh finds its config by the password file, not by HOME.
    (folder / "bin/ssh").write_text(
        f'#!/bin/sh\nexec {shutil.which("ssh")} -F {shlex.quote(str(folder))}/config "$@"\n'
    )
    (folder / "bin/ssh").chmod(0o755)
    servers = {}
    try:
        for name in ports:
            with (folder / f"{name}.log").open("w") as log:
                servers[name] = subprocess.Popen([*wrapper, sshd, "-De", "-f", folder / f"{name}.conf"], stderr=log)
            wait_until(lambda name=name: "listening" in (folder / f"{name}.log").read_text(), 30)
        yield Hops(folder, servers)
    finally:
        for server in servers.values():
            for session in psutil.Process(server.pid).children(recursive=True):  # a login outlasts its command
                if "sshd" in _name_of(session):
                    session.kill()
            server.terminate()
            server.wait()
