"""Loading a transformers model, and giving it an adapter."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from retorta_ml.models.layers import keep_layers
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.network import Network
from retorta_ml.models.precision import centre_logits
from retorta_ml.models.quantization import prepare_quantized_layers, quantization_config

UNTRAINED_FROM = "first_untrained_token"
"""A key of a model's config: the rows from this one on were added after it was last trained."""

_CLASSES: dict[str, Any] = {
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classifier": transformers.AutoModelForSequenceClassification,
}
_LORA_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}


@dataclasses.dataclass
class Model:
    """A transformer with its tokenizer and, if it classifies, its classes."""

    files: ModelFiles
    network: Network
    tokenizer: Any
    labels: list[str] | None
    quantize: str = "none"
    adapter: Any = None
    """The PeftModel around `network.module`, under LoRA."""
    base_is_altered: bool = False
    """Cut, grown, merged or given a new head, so that an adapter alone could not be loaded."""

    @property
    def shards_tables(self) -> bool:
        """Frozen tables would gain nothing: they are needed whole throughout a pass, and have no state."""
        return self.network.is_sharded and self.adapter is None


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    dtype: torch.dtype
    """Of the arithmetic, and of frozen weights. Trained ones are stored in fp32."""
    trust_remote_code: bool
    labels: list[str] | None
    quantize: str = "none"
    is_trained: bool = False
    lora_rank: int = 0
    dropout: float | None = None
    layers: list[list[int]] | None = None
    """If it is to be cut, those that each stack keeps."""
    merges: bool = True
    """Whether an adapter that an earlier run trained is merged. In 16 bits, that rounds some of it away."""


def load_weights(files: ModelFiles, device: str, options: LoadOptions) -> tuple[Any, Any]:
    """The transformers model, and any new adapter around it."""
    weights = _from_pretrained(files, device, options)
    if options.dtype.itemsize == 2 and files.family == "causal":
        centre_logits(weights)
    if options.layers:
        keep_layers(weights, options.layers)
    if options.lora_rank:
        return weights, add_lora(weights, files, options.lora_rank)
    return weights.requires_grad_(options.is_trained), None


def _from_pretrained(files: ModelFiles, device: str, options: LoadOptions) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if files.base:
        import peft

        base = _from_pretrained(files.base, device, options)
        adapted = peft.PeftModel.from_pretrained(base, files.folder, torch_device=device)
        # Merging into quantized weights would round the adapter away.
        merges = options.merges and not getattr(base, "is_quantized", False)
        return adapted.merge_and_unload() if merges else adapted.get_base_model()

    labels, dropout, trust_remote_code = options.labels, options.dropout, options.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    if labels:
        config.id2label, config.label2id = dict(enumerate(labels)), {name: i for i, name in enumerate(labels)}
    for key, value in vars(config).copy().items():
        if dropout is not None and ("dropout" in key or key.endswith("drop")) and type(value) is float:
            setattr(config, key, dropout)
    dtype = torch.float32 if options.is_trained and not options.lora_rank else options.dtype
    quantizing = (
        {}
        if files.is_quantized
        else {"quantization_config": quantization_config(options.quantize, dtype, files.family)}
    )
    with _without_adapter(files.folder) as folder:
        weights = _CLASSES[files.family].from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=trust_remote_code,
            ignore_mismatched_sizes=bool(labels),  # a classifier trained for other classes gets a new head
            use_kernels=False,  # unpinned code from the hub, whatever USE_HUB_KERNELS allows other jobs
            **quantizing,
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


def add_lora(weights: Any, files: ModelFiles, rank: int) -> Any:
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
