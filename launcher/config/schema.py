"""Every config key, with its type, default and meaning. A job adds its own keys under `job.`."""

from dataclasses import dataclass, field
from typing import Any

from launcher.config.fields import setting
from launcher.config.units import parse_mib, parse_minutes

QUANTIZATIONS = ("none", "8bit", "4bit")
METHOD_KEYS = ("train.lora_rank", "train.quantize", "train.optimizer")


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
    default_cpus: int = setting(4, "What `cpus=auto` asks for.", at_least=1)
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


@dataclass
class Data:
    train: str | None = setting(None, "Training examples; by default the built-in sample.", path="if_exists")
    valid: str | None = setting(None, "Validation examples; by default held out of `train`.", path="if_exists")
    test: str | None = setting(None, "Test examples, evaluated once at the end.", path="if_exists")
    prompt: str | None = setting(None, "Column with the prompt; usual names are recognised.")
    response: str | None = setting(None, "Column with the answer to learn; usual names are recognised.")
    context: list[str] = setting([], "Columns that are put before the prompt.")
    text: str | None = setting(None, "Column with plain text.")
    label: str | None = setting(None, "Column with the class of `text`.")
    messages: str | None = setting(None, "Column with chat messages, each with `role` and `content`.")
    normalize: list[str] = setting([], "Changes made to all text.", choices=("lower", "strip"))
    max_length: int = setting(512, "Most tokens of an example; longer ones are truncated.", at_least=4)
    valid_share: float = setting(0.1, "Share of `train` held out without `valid`.", above=0, at_most=0.5)
    valid_max: int | None = setting(None, "Most examples held out; `auto` is 128, or 1,000 with labels.", at_least=1)


@dataclass
class Train:
    lr: float | None = setting(None, "Peak learning rate; `auto` follows the method.", above=0, at_most=1)
    epochs: int = setting(1, "Passes over the data.", at_least=1)
    max_steps: int | None = setting(None, "Optimizer steps in all; replaces `epochs`.", at_least=1)
    batch_size: int = setting(8, "Examples in one optimizer step.", at_least=1)
    precision: str = setting("auto", "Precision of the arithmetic.", choices=("auto", "fp32", "bf16", "fp16"))
    optimizer: str = setting(
        "auto",
        "The optimizer; `auto` is adamw, with 8-bit state if memory needs it.",
        choices=("auto", "adamw", "adam", "sgd", "adamw_8bit", "adam_8bit", "sgd_8bit"),
    )
    weight_decay: float = setting(0.0, "Weight decay of matrices; biases and norms have none.", at_least=0)
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this norm; 0 does not clip.", at_least=0)
    schedule: str = setting("cosine", "Learning rate after warm-up.", choices=("cosine", "linear", "constant"))
    warmup: float = setting(0.05, "Share of the steps in which the learning rate rises.", at_least=0, at_most=1)
    dropout: float | None = setting(None, "Replaces all of the model's dropout rates.", at_least=0, at_most=0.9)
    lora_rank: int | None = setting(None, "Rank of LoRA; 0 trains all weights, as `auto` does if they fit.", at_least=0)
    quantize: str = setting("auto", "Storage of the frozen weights under LoRA.", choices=("auto", *QUANTIZATIONS))
    patience: int | None = setting(None, "Stop after this many validations without a gain; keep the best.", at_least=1)
    eval_steps: int | None = setting(None, "Steps between validations.", at_least=1)
    samples: int = setting(3, "Answers to generate at the end.", at_least=0, affects_result=False)
    logging_steps: int | None = setting(None, "Steps between log lines.", at_least=1, affects_result=False)
    save_steps: int | None = setting(None, "Most steps between checkpoints.", at_least=1, affects_result=False)
    micro_batch: int | None = setting(
        None,
        "Most examples in one forward pass; `auto` tunes it on the node.",
        at_least=1,
        affects_result=False,
    )
    gradient_checkpointing: bool | None = setting(
        None, "Recompute activations; `auto` only where memory needs it.", affects_result=False
    )
    memory_reserve: float = setting(
        0.2, "Share of the memory that plan and tuning leave free.", at_least=0, at_most=0.9, affects_result=False
    )
    compile: bool = setting(False, "Compile the model's layers with torch.compile.", affects_result=False)


@dataclass
class Refit:
    mode: str = setting("auto", "Whether to grow the vocabulary.", choices=("auto", "always", "never"))
    new_tokens: int = setting(2000, "Most tokens to add.", at_least=1)
    corpus_cap: int = setting(2000, "Most training texts to learn tokens from.", at_least=1)
    min_frequency: int = setting(2, "Fewest occurrences that earn a token.", at_least=1)
    every_samples: int | None = setting(None, "Also grow during training, after each so many examples.", at_least=0)
    workers: int = setting(0, "Processes that count words; 1 or less starts none.", affects_result=False)


@dataclass
class JobSettings:
    """The `job.` keys that every job has. A job's own `Settings` extends this class."""

    name: str = setting("", "The job's module in `jobs/`; by default the name of its YAML file.")
    fresh: bool = setting(False, "Start a new run every time, rather than find the earlier one.")


@dataclass
class Config:
    cluster: Cluster = field(default_factory=Cluster)
    env: Environment = field(default_factory=Environment)
    job: dict[str, Any] = field(default_factory=dict)
    name: str | None = setting(None, "Name of the run; by default made from its settings.", affects_result=False)
    runs_dir: str = setting("runs", "Folder that holds the runs.", path="always", affects_result=False)
    seed: int = setting(0, "Seed of every random choice.", at_least=0, at_most=2**32 - 1)
    debug: bool = setting(False, "Run a few steps in this process, where pdb works.")
    device: str = setting("auto", "`auto` is the GPU, if one was asked for.", choices=("auto", "cpu", "cuda"))
    partition: str = setting("auto", "Partitions, separated by commas; `auto` is all that fit.", affects_result=False)
    gpus: int | None = setting(None, "GPUs per node; `auto` is 1, or 0 on the CPU.", at_least=0, affects_result=False)
    nodes: int = setting(1, "Nodes.", at_least=1, affects_result=False)
    cpus: int | None = setting(None, "CPUs per node.", at_least=1, affects_result=False)
    mem: str = setting("auto", "Host memory per node, as in 32G.", parse=parse_mib, affects_result=False)
    time: str = setting("auto", "Time limit on Slurm, as in 90m, 12h or 2d.", parse=parse_minutes, affects_result=False)
    planned: list[str] = setting(
        [], "Filled in at submission: the keys that were left at `auto`.", choices=METHOD_KEYS, affects_result=False
    )
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    refit: Refit = field(default_factory=Refit)
