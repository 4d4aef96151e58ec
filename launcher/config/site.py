"""The keys that describe a site: its cluster, partitions and environments."""

import re
from dataclasses import dataclass

from launcher.config.fields import setting
from launcher.config.units import parse_mib, parse_minutes, parse_seconds
from launcher.errors import RequestError

_MAIL_TYPES = ("BEGIN", "END", "FAIL", "REQUEUE", "ALL", "TIME_LIMIT", "INVALID_DEPEND", "ARRAY_TASKS")
# Options of sbatch that Retorta writes itself, by the key that sets them.
_OWN_OPTIONS = {
    "partition": "partition",
    "nodes": "nodes",
    "time": "time",
    "job-name": "name",
    "dependency": "after",
    "array": "throttle",
    **{option: f"cluster.{option.replace('-', '_')}" for option in ("account", "qos", "constraint", "mail-user")},
    "mail-type": "cluster.mail_type",
    **dict.fromkeys(("ntasks", "ntasks-per-node"), "ranks"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "cpus"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "mem"),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), "gpus"),
    **dict.fromkeys(("output", "error", "open-mode"), "runs_dir"),
    **dict.fromkeys(("signal", "requeue", "no-requeue"), "job.resumable"),
}


def _parse_directive(text: str, key: str) -> None:
    if not (option := re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", text)):
        raise RequestError(f"{key} has {text!r}: write each as --option or --option=value, without #SBATCH.")
    if option[1] in ("clusters", "cluster"):
        raise RequestError(
            f"{key} has --clusters, where no verb could follow the job: submit on that cluster's login node."
        )
    if text == "--mem=0":  # all of the node's, which mem= cannot say
        return
    if own := "gpus" if re.match(r"--gres=(.*,)?gpu\b", text) else _OWN_OPTIONS.get(option[1]):
        raise RequestError(f"{key} has --{option[1]}, which Retorta writes itself: remove it, and set {own}.")


def _parse_host(text: str, key: str) -> None:
    if not re.fullmatch(r"(\w[\w.@-]*@)?\w[\w.-]*(:\d+)?", text, re.ASCII):
        raise RequestError(f"{key}={text} is not a host: write HOST, USER@HOST or USER@HOST:PORT.")


def _parse_user(text: str, key: str) -> None:
    if not re.fullmatch(r"\w[\w.@-]*", text, re.ASCII):
        raise RequestError(f"{key}={text} is not a user name: give the one that you log in with.")


@dataclass
class Partition:
    """A partition as its cluster file describes it. Slurm's own figures win wherever it can be asked."""

    gpu: str | None = setting(None, "Name of the GPU model.")
    gpu_memory: str | None = setting(None, "Memory that torch sees on one GPU.", parse=parse_mib)
    gpus_per_node: int = setting(0, "GPUs in one node.", at_least=0)
    cpus_per_node: int | None = setting(None, "Most CPUs that a job may take on one node.", at_least=1)
    mem_per_node: str | None = setting(None, "Memory of one node.", parse=parse_mib)
    max_nodes: int | None = setting(None, "Most nodes that a job may take.", at_least=1)
    max_time: str | None = setting(None, "Longest time that a job may ask for.", parse=parse_minutes)


@dataclass
class Cluster:
    name: str = setting("local", "Name of the cluster; by default that of its file.")
    scheduler: str = setting("slurm", "Where jobs run.", choices=("slurm", "local"))
    partitions: dict[str, Partition] = setting({}, "The partitions that `partition=auto` chooses from.")
    account: str | None = setting(
        None, "Slurm account to charge; by default `$SBATCH_ACCOUNT`, or else your usual one."
    )
    qos: str | None = setting(None, "Slurm quality of service; by default `$SBATCH_QOS`, or else the account's.")
    constraint: str | None = setting(None, "Features that a node must have, as in `a100|h100`.")
    gpu_flag: str = setting(
        "gres",
        "The option that asks for GPUs; `shard` asks for a part of one.",
        choices=("gres", "gpus-per-node", "gpus", "shard"),
    )
    gpu_type: str | None = setting(None, "Slurm's name of the GPU to ask for, as in `a30`; by default any.")
    mem_flag: bool = setting(True, "Give sbatch `--mem`; off by itself where Slurm does not schedule memory.")
    mail_user: str | None = setting(None, "Address to which Slurm sends mail.")
    mail_type: list[str] = setting(["END", "FAIL"], "When it does, if there is an address.", choices=_MAIL_TYPES)
    directives: list[str] = setting([], "More options for sbatch, as in `--tmp=20G`.", parse=_parse_directive)
    setup: list[str] = setting([], "Shell lines that run before the modules are loaded.")
    modules: list[str] = setting([], "Modules loaded before a conda environment or venv is activated.")
    conda_init: str | None = setting(None, "Shell line that defines `conda activate`; by default it is looked for.")
    template: str | None = setting(None, "Your own Jinja template of the sbatch scripts.", path="always")
    login: str | None = setting(None, "The login node, for `--remote`.", parse=_parse_host)
    gate: str | None = setting(None, "The host through which `--remote` reaches it.", parse=_parse_host)
    user: str | None = setting(None, "Your name on both; by default what your ssh config says.", parse=_parse_user)
    remote_dir: str | None = setting(None, "Where `--remote` works; by default `~/retorta-work/THIS_FOLDER`.")
    default_env: str = setting("current", "The environment, unless `env=` names another.")
    default_cpus: int = setting(4, "What `cpus=auto` asks for, for each rank.", at_least=1)
    default_mem: str = setting("16G", "What `mem=auto` asks for, if the job cannot tell.", parse=parse_mib)
    default_time: str = setting("12h", "What `time=auto` asks for.", parse=parse_minutes)
    shards: int = setting(1, "With `gpu_flag=shard`, how many shards of one GPU to ask for.", at_least=1)
    shards_per_gpu: int | None = setting(None, "How many a GPU has; `auto` asks Slurm.", at_least=1)
    keep_login: str = setting(
        "30m", "How long `--remote` keeps its idle connection, so that it need not log in again.", parse=parse_seconds
    )

    @property
    def gpu_share(self) -> float:
        """The part of its GPU's memory that a job may take. Slurm does not enforce it."""
        return min(self.shards / self.shards_per_gpu, 1) if self.gpu_flag == "shard" and self.shards_per_gpu else 1


@dataclass
class Environment:
    """With neither `conda` nor `venv`, it is the interpreter that submits. Beside an `image`, only the supervisor's."""

    conda: str | None = setting(None, "Name or folder of a conda environment.")
    venv: str | None = setting(None, "Folder of a virtual environment.", path="always")
    file: str | None = setting(None, "The file in `envs/` that creates the conda environment.")
    modules: list[str] = setting([], "Modules loaded after the cluster's.")
    check: bool = setting(True, "Activate the environment and look for its packages before submitting.")
    image: str | None = setting(None, "An Apptainer image, FILE.sif, in which the ranks run.", path="always")

    @property
    def is_current(self) -> bool:
        return self.conda is None and self.venv is None
