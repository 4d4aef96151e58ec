"""Loading a job's models, in the precision and the sharding that suit its node, and saving the result."""

import dataclasses
import math
from typing import Any

import torch

from launcher.api import Job, JobError, format_bytes
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.splits import Splits
from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import gather_on_first
from retorta_ml.memory.allocator import keep_tensors_off_the_heap
from retorta_ml.memory.estimate import Method
from retorta_ml.memory.readings import free_caches
from retorta_ml.memory.sizing import RUNTIME_BYTES, fit_step
from retorta_ml.models import sharding
from retorta_ml.models.loading import LoadOptions, Model, load_weights
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.network import Network
from retorta_ml.models.precision import DTYPES, choose_precision
from retorta_ml.models.saving import write_model
from retorta_ml.stages.inputs import Teaching, pinned_model
from retorta_ml.stages.planning import describe_work


def load_model(job: Job, splits: Splits, key: str = "model") -> Model:
    """The model that the setting `job.KEY` names, ready to be trained as `train.` says."""
    files = pinned_model(job, key)
    # A classifier that is trained further keeps its classes, and their order.
    labels = files.labels if splits.labels and set(splits.labels) <= set(files.labels or ()) else splits.labels
    dtype = settle_precision(job, files)
    shards = _settle_sharding(job, splits, dtype, [files])
    return _load(job, files, _training_options(job, dtype, labels), "model", shards=shards)


def load_student_and_teacher(job: Job, splits: Splits, key: str, teaching: Teaching) -> tuple[Model, Model]:
    """The student as `load_model` gives it, with the teacher's classes; and the teacher, frozen."""
    teacher_files, files = pinned_model(job, teaching.key), pinned_model(job, teaching.student_key(key))
    dtype = settle_precision(job, teacher_files, files)
    shards = _settle_sharding(job, splits, dtype, [files, teacher_files], teaching)
    teacher = load_frozen(job, teacher_files, dtype, teaching.quantize, shards, role="teacher")
    job.report(teacher_parameters=teacher.network.size())
    options = _training_options(job, dtype, teacher.labels, teaching.student_layers)
    return _load(job, files, options, "model", shards=shards), teacher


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
            write_model(model, folder)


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


def _training_options(job: Job, dtype: torch.dtype, labels: list[str] | None, layers: int | None = None) -> LoadOptions:
    train, trusts = job.config.train, job.settings.trust_remote_code
    return LoadOptions(dtype, trusts, labels, train.quantize, True, train.lora_rank or 0, train.dropout, layers)


def _load(job: Job, files: ModelFiles, options: LoadOptions, role: str, *, shards: bool) -> Model:
    torch.manual_seed(job.config.seed)  # for a new classifier head, and for LoRA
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
    # The estimate counts CUDA's context, which is already there.
    own = job.memory().limit if device == "cpu" else torch.cuda.mem_get_info(job.device)[0] + RUNTIME_BYTES["cuda"]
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
