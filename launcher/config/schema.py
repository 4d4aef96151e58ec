"""Every config key, with its type, default and meaning. A job adds its own keys under `job.`."""

from dataclasses import dataclass, field
from typing import Any

from launcher.config.fields import setting
from launcher.config.site import Cluster, Environment
from launcher.config.units import parse_mib, parse_minutes, parse_seconds
from launcher.text import parse_encoding

QUANTIZATIONS = ("none", "8bit", "4bit")
METHOD_KEYS = ("train.lora_rank", "train.quantize", "train.optimizer")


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
    max_length: int = setting(512, "Most tokens of an example; see `long`.", at_least=4)
    valid_share: float = setting(0.1, "Share of `train` held out without `valid`.", above=0, at_most=0.5)
    valid_max: int | None = setting(None, "Most examples held out; `auto` is 128, or 1,000 with labels.", at_least=1)
    unlabeled: str | None = setting(
        None,
        "Prompts without answers: `job=generate` answers them, and in `job=distill` the teacher does.",
        path="if_exists",
    )
    encoding: str | None = setting(
        None, "Of text files, as in `cp850`; by default it is detected.", parse=parse_encoding
    )
    ignore: list[str] = setting([], "Columns, or fields of messages, that are not read whatever they mean.")
    system: str | None = setting(None, "Column with the system turn, or a sentence that is the turn of every row.")
    chosen: str | None = setting(None, "Column with the better of two answers; usual names are recognised.")
    rejected: str | None = setting(None, "Column with the worse of the two, which `job=dpo` learns to avoid.")
    long: str = setting(
        "auto",
        "What becomes of an example over `max_length`; `auto` splits plain text, and truncates the rest.",
        choices=("auto", "split", "truncate", "drop"),
    )
    chat_template: str | None = setting(
        None, "A model or a file whose chat template replaces the model's own.", path="if_exists"
    )
    label_kind: str = setting(
        "auto",
        "Whether a label is one class, several classes, or a score; `auto` follows the labels and the model.",
        choices=("auto", "class", "classes", "score"),
    )
    source_lang: str | None = setting(None, "The prompts' language, for NLLB and mBART, as in `eng_Latn`.")
    target_lang: str | None = setting(None, "The responses' language, as in `por_Latn`.")


TRAIN_WITH_UNLABELED = {"epochs": None, "dropout": 0.0}
"""Other defaults, for answers that a model has written: they cost more to make than to train on."""


@dataclass
class Train:
    lr: float | None = setting(None, "Peak learning rate; `auto` follows the method.", above=0, at_most=1)
    epochs: int | None = setting(
        1,
        "Passes over the data. `auto`, the default with `data.unlabeled`, is 3, or up to 10 for a classifier.",
        at_least=1,
    )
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
    dropout: float | None = setting(
        None,
        "Replaces all of the model's dropout rates; 0 if a teacher answers `data.unlabeled`.",
        at_least=0,
        at_most=0.9,
    )
    lora_rank: int | None = setting(None, "Rank of LoRA; 0 trains all weights, as `auto` does if they fit.", at_least=0)
    quantize: str = setting("auto", "Storage of the frozen weights under LoRA.", choices=("auto", *QUANTIZATIONS))
    patience: int | None = setting(None, "Stop after this many validations without a gain; keep the best.", at_least=1)
    eval_steps: int | None = setting(None, "Steps between validations.", at_least=1)
    samples: int = setting(3, "Answers to generate at the end.", at_least=0, affects_result=False)
    logging_steps: int | None = setting(None, "Steps between log lines.", at_least=1, affects_result=False)
    save_steps: int | None = setting(
        None, "Most steps between checkpoints; `auto` keeps saving to 2% of the time.", at_least=1, affects_result=False
    )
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
    parallel: str = setting(
        "auto",
        "On several ranks, whether each has the whole model; `auto` shards it only if it does not fit.",
        choices=("auto", "ddp", "fsdp"),
        affects_result=False,
    )
    compile: bool | None = setting(
        None, "Compile the layers and the loss; `auto` does on a GPU, if the run repays it.", affects_result=False
    )
    best_by: str | None = setting(None, "Keep the checkpoint that is best by this figure; `patience` follows it too.")
    class_weights: str | None = setting(None, "Of a classifier's loss: `balanced`, or as in `spam:5,ham:1`.")
    lora_alpha: float | None = setting(None, "LoRA's update is scaled by this over the rank.", above=0)
    lora_dropout: float | None = setting(None, "Dropout on the input of LoRA.", at_least=0, at_most=0.9)
    lora_targets: list[str] = setting(
        [], "Layers that LoRA adapts, as in `[q_proj,v_proj]`; by default all linear ones."
    )

    @property
    def followed_figure(self) -> str:
        """`best_by`, which may be written as `compare` shows it."""
        return (self.best_by or "").removeprefix("valid_")

    def plain_method(self) -> dict[str, Any]:
        """What `auto` means for each of `METHOD_KEYS`, where no plan speaks against it."""
        rank = 16 if self.quantize in ("8bit", "4bit") else 0
        return {"train.lora_rank": rank, "train.quantize": "none", "train.optimizer": "adamw"}


@dataclass
class Refit:
    mode: str = setting("auto", "Whether to grow the vocabulary.", choices=("auto", "always", "never"))
    new_tokens: int = setting(2000, "Most tokens to add.", at_least=1)
    corpus_cap: int = setting(2000, "Most training texts to learn tokens from.", at_least=1)
    min_frequency: int = setting(2, "Fewest occurrences that earn a token.", at_least=1)
    every_samples: int | None = setting(None, "Also grow during training, after each so many examples.", at_least=0)
    workers: int = setting(0, "Processes that count words; 1 or less starts none.", affects_result=False)


@dataclass
class Generate:
    max_new_tokens: int | None = setting(
        None, "Most tokens of an answer; `auto` is 1.5 times the longest reference, or 256 in job=generate.", at_least=1
    )
    temperature: float = setting(0.0, "Of sampling; 0 always takes the likeliest token.", at_least=0)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that add up to this share.", above=0, at_most=1)


@dataclass
class Eval:
    metrics: list[str] = setting(
        [], "Figures of the answers, or `FILE.py:FUNCTION`; by default all that suit the data."
    )
    examples: int | None = setting(
        None, "Most validation prompts that are answered; `auto` keeps to a tenth of the time.", at_least=0
    )
    answer_test: bool = setting(True, "A training ends by answering all of `data.test`; without, it gives its loss.")


@dataclass
class JobSettings:
    """The `job.` keys that every job has. A job's own `Settings` extends this class."""

    name: str = setting("", "The job's module in `jobs/`; by default the name of its YAML file.")
    fresh: bool = setting(False, "Start a new run every time, rather than find the earlier one.")
    resumable: bool = setting(True, "It can go on from where it stopped, so it is restarted.", affects_result=False)


@dataclass
class Recovery:
    retries: int = setting(5, "Attempts in a row without progress that end the run.", at_least=1, affects_result=False)
    max_mem: str = setting(
        "auto", "Ceiling of `mem` after memory kills; `auto` is four times it.", parse=parse_mib, affects_result=False
    )
    hang_after: str = setting(
        "30m", "Time without a sign of life that counts as a hang.", parse=parse_seconds, affects_result=False
    )
    warning: str = setting(
        "auto",
        "How long before its time limit a run is told to save; `auto` is a sixth of it, from 30s to 10m.",
        parse=parse_seconds,
        affects_result=False,
    )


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
    ranks: int | None = setting(None, "Processes per node; `auto` is one a GPU.", at_least=1, affects_result=False)
    cpus: int | None = setting(None, "CPUs of each rank.", at_least=1, affects_result=False)
    mem: str = setting("auto", "Host memory per node, as in 32G.", parse=parse_mib, affects_result=False)
    time: str = setting("auto", "Time limit on Slurm, as in 90m, 12h or 2d.", parse=parse_minutes, affects_result=False)
    after: list[str] = setting([], "Runs that must complete first.", affects_result=False)
    throttle: int = setting(4, "Most points of a sweep's job array that run at once.", at_least=1, affects_result=False)
    tensorboard: bool = setting(False, "Also write TensorBoard logs, in `tensorboard/`.", affects_result=False)
    cache_limit: str = setting(
        "20G",
        "Disk for the cache of `runs_dir`; beyond it, what was used longest ago goes when a run ends.",
        parse=parse_mib,
        affects_result=False,
    )
    planned: list[str] = setting(
        [], "Filled in at submission: the keys that were left at `auto`.", choices=METHOD_KEYS, affects_result=False
    )
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    refit: Refit = field(default_factory=Refit)
    recovery: Recovery = field(default_factory=Recovery)
    generate: Generate = field(default_factory=Generate)
    eval: Eval = field(default_factory=Eval)

    @property
    def runs_here(self) -> bool:
        return self.cluster.scheduler == "local" or self.debug

    @property
    def wants_gpu(self) -> bool:
        """Once the resources are resolved."""
        return bool(self.gpus) and self.device != "cpu"

    @property
    def ranks_per_node(self) -> int:
        return self.ranks or self.gpus or 1

    @property
    def world_size(self) -> int:
        return self.ranks_per_node * self.nodes
