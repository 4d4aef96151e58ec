"""Loading a job's models, in the precision and the sharding that suit its node, and saving the result."""

import dataclasses
import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from launcher.api import Config, Job, JobError, Train, format_bytes
from retorta_ml.data.examples import label_kind
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.splits import Splits
from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import gather_on_first
from retorta_ml.memory.allocator import keep_tensors_off_the_heap, return_freed_memory
from retorta_ml.memory.estimate import Method
from retorta_ml.memory.readings import free_caches
from retorta_ml.memory.sizing import RUNTIME_BYTES, fit_step
from retorta_ml.models import sharding
from retorta_ml.models.languages import answer_in_target_language
from retorta_ml.models.loading import LoadOptions, Model, load_weights
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.lora import Lora
from retorta_ml.models.network import Network
from retorta_ml.models.precision import DTYPES, choose_precision
from retorta_ml.models.saving import write_model
from retorta_ml.stages.cutting import choose_layers
from retorta_ml.stages.inputs import Teaching, pinned_model
from retorta_ml.stages.planning import describe_work

_PLAIN_TURNS = (
    "{% for turn in messages %}{{ turn.content }}{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}"
)


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a distillation's models are loaded on this node, and the files that its student starts from."""

    dtype: torch.dtype
    shards: bool
    student: ModelFiles


def load_model(job: Job, splits: Splits, key: str = "model") -> Model:
    """The model that the setting `job.KEY` names, ready to be trained as `train.` says."""
    files = pinned_model(job, key)
    dtype = settle_precision(job, files)
    options = _training_options(job, job.config.train, dtype, _classes(files, splits))
    if options.labels:
        options = dataclasses.replace(options, label_kind=label_kind(splits.sample))
    return _load(job, files, options, "model", shards=_settle_sharding(job, splits, dtype, [files]))


def settle_placement(job: Job, splits: Splits, key: str, teaching: Teaching) -> Placement:
    teacher, student = pinned_model(job, teaching.key), pinned_model(job, teaching.student_key(key))
    dtype = settle_precision(job, teacher, student)
    return Placement(dtype, _settle_sharding(job, splits, dtype, [student, teacher], teaching), student)


def load_teacher(job: Job, placement: Placement, files: ModelFiles, quantize: str, role: str) -> Model:
    return _able_to_converse(load_frozen(job, files, placement.dtype, quantize, placement.shards, role), placement)


def load_learner(
    job: Job, splits: Splits, placement: Placement, teaching: Teaching, teacher: Model, role: str
) -> Model:
    """A student of this teacher, or cut from it."""
    count = teaching.student_layers
    layers = choose_layers(job, teacher, splits, count) if count else None
    options = _training_options(job, job.config.train, placement.dtype, teacher.labels, layers)
    return _load(job, teacher.files if layers else placement.student, options, role, shards=placement.shards)


def load_for_tuning(
    job: Job, config: Config, splits: Splits, placement: Placement, files: ModelFiles, *, shards: bool
) -> Model:
    """The teacher, ready to be trained as `config` says."""
    options = _training_options(job, config.train, placement.dtype, _classes(files, splits))
    return _able_to_converse(_load(job, files, options, "tuning_model", shards=shards, seed=config.seed), placement)


@contextmanager
def for_a_while() -> Iterator[None]:
    """Give back the memory of the models that were loaded in the block, which nothing else may refer to."""
    with ranks.forgetting_passes():
        yield
    gc.collect()
    free_caches()
    return_freed_memory()


def _gpu_bytes(job: Job) -> int:
    """An estimate counts CUDA's context, which is already there."""
    free, total = torch.cuda.mem_get_info(job.device)
    return min(free + RUNTIME_BYTES["cuda"], int(total * job.config.cluster.gpu_share))


def memory_of_rank(job: Job) -> int:
    """The least that any rank has for a step."""
    if job.device == "cpu":
        return min(ranks.gather(job.memory().limit // job.config.ranks_per_node))
    return min(ranks.gather(_gpu_bytes(job)))


def load_for_inference(job: Job) -> Model:
    """The model that `job.model` names, frozen, and stored as `job.quantize` says."""
    files, settings = pinned_model(job, "model"), job.settings
    dtype = settle_precision(job, files)
    options = LoadOptions(dtype, settings.trust_remote_code, files.labels, settings.quantize, merges=dtype.itemsize > 2)
    return _load(job, files, options, "model", shards=False)


def save_model(job: Job, model: Model | torch.nn.Module) -> None:
    """As the run's `model/`: for `from_pretrained`, or of a plain module as model.safetensors. It is not run again."""
    gather_on_first(model.network.module if isinstance(model, Model) else model)
    if ranks.own() == 0:
        with job.saving_model() as folder:
            write_model(model, folder, job.path / "model")


def settle_precision(job: Job, *models: ModelFiles) -> torch.dtype:
    """Chosen by the first attempt and kept by the others, since it changes the result. The oldest GPU decides."""
    is_cuda = job.device.startswith("cuda")
    capability = min(ranks.gather(torch.cuda.get_device_capability(job.device))) if is_cuda else None
    name = job.config.train.precision
    if name == "auto" and not (name := ranks.from_first(lambda: job.recall("precision"))):
        name, reason = choose_precision(capability, overflows=any(m.overflows_fp16 for m in models))
        job.remember("precision", name)
        job.event("precision", f"{name}, as {reason}", precision=name, reason=reason)
    if name == "bf16" and capability and capability < (8, 0):
        raise JobError("This GPU lacks bf16: choose a newer one, or start a run with train.precision=fp16.")
    return DTYPES[name]


def load_frozen(
    job: Job, files: ModelFiles, dtype: torch.dtype, quantize: str = "none", shards: bool = False, role: str = "model"
) -> Model:
    """Quantized weights stay whole on every rank, whatever `shards` says."""
    options = LoadOptions(dtype, job.settings.trust_remote_code, files.labels, quantize)
    return _load(job, files, options, role, shards=shards and quantize == "none" and not files.is_quantized)


def _classes(files: ModelFiles, splits: Splits) -> list[str] | None:
    """A classifier that is trained further keeps its classes, and their order."""
    if label_kind(splits.sample) == "score":
        return files.labels if files.label_kind == "score" else ["score"]
    return files.labels if splits.labels and set(splits.labels) <= set(files.labels or ()) else splits.labels


def _able_to_converse(teacher: Model, placement: Placement) -> Model:
    """The student's data may be conversations. A teacher with no template reads each turn as it reads a prompt."""
    tokenizer = teacher.tokenizer
    if teacher.network.family == "causal" and not tokenizer.chat_template and placement.student.has_chat_template:
        opens = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template = "{{ bos_token }}" * opens + _PLAIN_TURNS
    return teacher


def _training_options(
    job: Job, train: Train, dtype: torch.dtype, labels: list[str] | None, layers: list[list[int]] | None = None
) -> LoadOptions:
    trusts = job.settings.trust_remote_code
    lora = Lora(train.lora_rank, train.lora_alpha, train.lora_dropout, train.lora_targets) if train.lora_rank else None
    return LoadOptions(
        dtype, trusts, labels, train.quantize, True, lora, train.dropout, layers, True, (labels and "class") or None
    )


def _load(
    job: Job, files: ModelFiles, options: LoadOptions, role: str, *, shards: bool, seed: int | None = None
) -> Model:
    torch.manual_seed(job.config.seed if seed is None else seed)  # for a new classifier head, and for LoRA
    weights, adapter = _load_sharded(job, files, options) if shards else load_weights(files, job.device, options)
    network = Network(weights, files.family, options.dtype, job.config.data.max_length)
    if shards:
        sharding.run_in_lockstep(network, trains=options.is_trained)
    weights.register_forward_pre_hook(lambda *_: job.alive())  # so no evaluation or generation is taken for a hang

    size, trained = network.size(), sum(weight.numel() for weight in network.trained_weights().values())
    state = f"{trained / 1e6:,.1f} M trained" if trained else "frozen"
    state += f", sharded over {ranks.count()} ranks" if shards else ""
    message = (
        f"{files.name}: {size / 1e6:,.1f} M parameters, {state}; {'packed' if network.packs else 'padded'} batches"
    )
    details = {"parameters": size, "trainable": trained, "packed": network.packs, "sharded": shards}
    job.event(role, message, name=files.name, revision=files.revision, **details)

    tokenizer = files.load_tokenizer(trust_remote_code=options.trust_remote_code)
    answer_in_target_language(weights, tokenizer)
    if options.is_trained and not network.router_weight and files.text_config.get("router_aux_loss_coef"):
        job.log(role, "no router loss is added, as its config.json does not set output_router_logits")
    is_altered = bool(options.layers or files.base or options.labels)
    return Model(files, network, tokenizer, options.labels, options.quantize, adapter, is_altered)


def _load_sharded(job: Job, files: ModelFiles, options: LoadOptions) -> tuple[Any, Any]:
    """A node's ranks load one after the other, so that its memory holds one whole model at most."""
    if job.device == "cpu":
        keep_tensors_off_the_heap()
    mesh = sharding.make_mesh(job.device)
    with ranks.in_order(job.local_rank, max(ranks.gather(job.local_rank)) + 1):
        weights, adapter = load_weights(files, "cpu", options)
        sharding.shard(weights, mesh, job.device, options.dtype)
        free_caches()
    return weights, adapter


def _settle_sharding(
    job: Job, splits: Splits, dtype: torch.dtype, files: list[ModelFiles], teaching: Teaching | None = None
) -> bool:
    """On the node, since a run may go on with other ranks and GPUs. `files` are as `describe_work` takes them."""
    if ranks.count() == 1:
        return False
    train, method, device = job.config.train, Method.of(job.config.train), torch.device(job.device).type
    own = job.memory().limit if device == "cpu" else _gpu_bytes(job)
    memory = min(ranks.gather(own))

    def decide() -> tuple[bool, str]:
        if files[0].is_quantized or not method.can_shard:
            return False, "quantized weights and 8-bit state cannot be sharded"
        if train.parallel != "auto":
            return train.parallel == "fsdp", "as set"
        if job.recall("sharding") == {"ranks": ranks.count(), "shards": True}:
            return True, "as in the attempt before"
        if not (work := describe_work(job.config, files, splits.sample[:SAMPLE_ROWS], teaching)):
            return False, "the model's config does not give its size"
        batch_size = math.ceil(train.batch_size / ranks.count())
        work = dataclasses.replace(work, batch_size=batch_size, device=device, value_bytes=dtype.itemsize)
        whole, chosen = (fit_step(work, method, train, memory, over) for over in (1, ranks.count()))
        needs = f"with whole weights a rank needs about {format_bytes(whole.peak)} of its {format_bytes(memory)}"
        return chosen.work.shards > 1, needs

    shards, reason = ranks.from_first(decide)
    job.remember("sharding", {"ranks": ranks.count(), "shards": shards})
    job.event("parallel", f"{'FSDP2' if shards else 'DDP'}: {reason}", sharded=shards, reason=reason)
    return shards
