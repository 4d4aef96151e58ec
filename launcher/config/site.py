"""The keys that describe a site: its cluster, partitions and environments."""

from dataclasses import dataclass

from launcher.config.fields import setting
from launcher.config.units import parse_mib, parse_minutes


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
    modules: list[str] = setting([], "Modules loaded before a conda environment or venv is activated.")
    conda_init: str = setting('eval "$(conda shell.bash hook)"', "Shell line that defines `conda activate`.")
    account: str | None = setting(None, "Slurm account to charge.")
    qos: str | None = setting(None, "Slurm quality of service.")
    default_env: str = setting("current", "The environment, unless `env=` names another.")
    default_cpus: int = setting(4, "What `cpus=auto` asks for, for each rank.", at_least=1)
    default_mem: str = setting("16G", "What `mem=auto` asks for, if the job cannot tell.", parse=parse_mib)
    default_time: str = setting("12h", "What `time=auto` asks for.", parse=parse_minutes)


@dataclass
class Environment:
    """With neither `conda` nor `venv`, the job runs in the interpreter that submits it."""

    conda: str | None = setting(None, "Name or folder of a conda environment.")
    venv: str | None = setting(None, "Folder of a virtual environment.", path="always")
    file: str | None = setting(None, "The file in `envs/` that creates the conda environment.")
    modules: list[str] = setting([], "Modules loaded after the cluster's.")
    check: bool = setting(True, "Activate the environment and look for its packages before submitting.")

    @property
    def is_current(self) -> bool:
        return self.conda is None and self.venv is None
