"""Loading a model to train or to teach."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from launcher.api import Job
from retorta_ml.data.encoding import load_tokenizer
from retorta_ml.distributed import ranks, sharding
from retorta_ml.memory.allocator import keep_tensors_off_the_heap
from retorta_ml.memory.readings import free_caches
from retorta_ml.models.embeddings import NewRows
from retorta_ml.models.layers import keep_layers
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.network import Network
from retorta_ml.models.quantization import prepare_quantized_layers, quantization_config

_CLASSES: dict[str, Any] = {
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classifier": transformers.AutoModelForSequenceClassification,
}
_LORA_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}


@dataclasses.dataclass
class Model:
    files: ModelFiles
    network: Network
    tokenizer: Any
    labels: list[str] | None
    adapter: Any = None
    """The PeftModel around `network.model`, under LoRA."""
    base_is_altered: bool = False
    """Cut, grown, merged or given a new head, so that an adapter alone could not be loaded."""
    new_rows: NewRows | None = None

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        rows, named = self.new_rows, self.network.model.named_parameters()
        whole = {name: p for name, p in named if p.requires_grad and not (rows and rows.stands_for(p))}
        return whole | (rows.parameters if rows else {})

    def embeddings(self) -> list[torch.nn.Parameter]:
        """The trained weights of which a step reads only some rows."""
        tables = (module.weight for module in self.network.model.modules() if isinstance(module, torch.nn.Embedding))
        return [*tables, *(self.new_rows.parameters.values() if self.new_rows else ())]  # type: ignore[list-item]

    @property
    def shards_tables(self) -> bool:
        """Frozen tables would gain nothing: they are needed whole throughout a pass, and have no state."""
        return self.network.is_sharded and self.adapter is None

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.network.model, "is_quantized", False))

    def size(self) -> int:
        """Parameters, less any adapter's."""
        model = self.network.model
        added = sum(p.numel() for n, p in model.named_parameters() if "lora_" in n or "original_module" in n)
        return int(model.num_parameters() - added)


def load_trainable(
    job: Job,
    files: ModelFiles,
    dtype: torch.dtype,
    labels: list[str] | None,
    layers: int | None = None,
    *,
    shards: bool = False,
) -> Model:
    train, adapter = job.config.train, None

    def load(device: str) -> Any:
        nonlocal adapter
        torch.manual_seed(job.config.seed)  # for a new classifier head, and for LoRA
        stored = dtype if train.lora_rank else torch.float32  # a frozen base needs no fp32 copy
        weights = _load(job, files, device, stored, train.quantize, labels, train.dropout)
        if layers:
            keep_layers(weights, layers)
        if train.lora_rank:
            adapter = _add_lora(weights, files, train.lora_rank)
            return weights
        return weights.requires_grad_(True)  # merging an adapter leaves them frozen

    model = _assemble(job, files, _load_sharded(job, load, dtype) if shards else load(job.device), dtype, labels)
    model.adapter, model.base_is_altered = adapter, bool(layers or files.base or labels)
    trainable = sum(parameter.numel() for parameter in model.trainable().values())
    _announce(job, "model", model, f"{trainable / 1e6:,.1f} M trained", trainable=trainable)
    return model


def load_frozen(
    job: Job,
    files: ModelFiles,
    dtype: torch.dtype,
    quantize: str = "none",
    event: str = "teacher",
    *,
    shards: bool = False,
) -> Model:
    """Quantized weights stay whole on every rank, whatever `shards` says."""

    def load(device: str) -> Any:
        return _load(job, files, device, dtype, quantize, files.labels, dropout=None).requires_grad_(False)

    can_shard = quantize == "none" and not files.is_quantized
    weights = _load_sharded(job, load, dtype) if shards and can_shard else load(job.device)
    model = _assemble(job, files, weights, dtype, files.labels)
    _announce(job, event, model, "frozen")
    return model


def _load_sharded(job: Job, load: Callable[[str], Any], dtype: torch.dtype) -> Any:
    """A node's ranks load one after the other, so that its memory holds one whole model at most."""
    if job.device == "cpu":
        keep_tensors_off_the_heap()
    mesh = sharding.make_mesh(job.device)
    with ranks.in_order(job.local_rank, max(ranks.gather(job.local_rank)) + 1):
        weights = load("cpu")
        sharding.shard(weights, mesh, job.device, dtype)
        free_caches()
    return weights


def _load(
    job: Job,
    files: ModelFiles,
    device: str,
    dtype: torch.dtype,
    quantize: str,
    labels: list[str] | None,
    dropout: float | None,
) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if files.base:
        import peft

        base = _load(job, files.base, device, dtype, quantize, labels, dropout)
        adapted = peft.PeftModel.from_pretrained(base, files.folder, torch_device=device)
        # Merging into quantized weights would round the adapter away.
        return adapted.merge_and_unload() if not getattr(base, "is_quantized", False) else adapted.get_base_model()

    trust = job.settings.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=trust)
    if labels:
        config.id2label, config.label2id = dict(enumerate(labels)), {name: i for i, name in enumerate(labels)}
    for key, value in vars(config).copy().items():
        if dropout is not None and ("dropout" in key or key.endswith("drop")) and type(value) is float:
            setattr(config, key, dropout)
    with _without_adapter(files.folder) as folder:
        weights = _CLASSES[files.family].from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=trust,
            ignore_mismatched_sizes=bool(labels),  # a classifier trained for other classes gets a new head
            use_kernels=False,  # unpinned code from the hub, whatever USE_HUB_KERNELS allows other jobs
            **(
                {}
                if files.is_quantized
                else {"quantization_config": quantization_config(quantize, dtype, files.family)}
            ),
        )
    prepare_quantized_layers(weights)
    return weights


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """For a base that is saved beside its adapter, which transformers would otherwise load with it."""
    if not (folder / "adapter_config.json").exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for file in folder.iterdir():
            if not file.name.startswith("adapter_"):
                Path(links, file.name).symlink_to(file)
        yield Path(links)


def _add_lora(weights: Any, files: ModelFiles, rank: int) -> Any:
    import peft

    is_transposed = any(isinstance(module, transformers.pytorch_utils.Conv1D) for module in weights.modules())
    config = peft.LoraConfig(
        task_type=_LORA_TASKS[files.family],
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=is_transposed,
    )
    adapter = peft.get_peft_model(weights, config)
    for parameter in weights.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for layer in weights.modules():
        if hasattr(layer, "cast_input_dtype_enabled"):  # to the adapter's fp32, which autocast would only cast back
            layer.cast_input_dtype_enabled = False
    return adapter


def _assemble(job: Job, files: ModelFiles, weights: Any, dtype: torch.dtype, labels: list[str] | None) -> Model:
    network = Network(weights, files.family, dtype, job.config.data.max_length)
    if network.is_sharded:
        sharding.take_turns(network, trains=any(parameter.requires_grad for parameter in weights.parameters()))
    weights.register_forward_pre_hook(lambda *_: job.alive())  # so no evaluation or generation is taken for a hang
    return Model(files, network, load_tokenizer(files, trust_remote_code=job.settings.trust_remote_code), labels)


def _announce(job: Job, event: str, model: Model, role: str, **details: Any) -> None:
    layout = "packed" if model.network.packs else "padded"
    role += f", sharded over {ranks.count()} ranks" if model.network.is_sharded else ""
    job.event(
        event,
        f"{model.files.name}: {model.size() / 1e6:,.1f} M parameters, {role}; {layout} batches",
        name=model.files.name,
        revision=model.files.revision,
        parameters=model.size(),
        packed=model.network.packs,
        sharded=model.network.is_sharded,
        **details,
    )
