"""Loading a transformers model, and giving it an adapter."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from retorta_ml.data.examples import Family, LabelKind
from retorta_ml.models.batch import PROBLEM_TYPES
from retorta_ml.models.layers import keep_layers, other_senses
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.lora import Lora, add_lora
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
    lora: Lora | None = None
    dropout: float | None = None
    layers: list[list[int]] | None = None
    """If it is to be cut, those that each stack keeps."""
    merges: bool = True
    """Whether an adapter that an earlier run trained is merged. In 16 bits, that rounds some of it away."""
    label_kind: LabelKind | None = None
    """What a classifier is to be trained for."""


def model_class(config: Any, family: Family) -> Any:
    """Most models that also see are no causal ones to transformers, though they run on text alone."""
    sees = family == "causal" and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if sees and is_known else _CLASSES[family]


def load_weights(files: ModelFiles, device: str, options: LoadOptions) -> tuple[Any, Any]:
    """The transformers model, and any new adapter around it."""
    weights = _from_pretrained(files, device, options)
    if options.dtype.itemsize == 2 and files.family == "causal":
        centre_logits(weights)
    if options.layers:
        keep_layers(weights, options.layers)
    if options.lora:
        return weights, add_lora(weights, files.family, options.lora)
    weights.requires_grad_(options.is_trained)
    for name in other_senses(weights):
        weights.get_submodule(name).requires_grad_(False)
    return weights, None


def _from_pretrained(files: ModelFiles, device: str, options: LoadOptions) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if files.base:
        import peft

        base = _from_pretrained(files.base, device, options)
        adapted = peft.PeftModel.from_pretrained(base, files.folder, torch_device=device)
        if (files.folder / "generation_config.json").is_file():
            base.generation_config = transformers.GenerationConfig.from_pretrained(files.folder)
        _merge_rows(base)
        # Merging into quantized weights would round the adapter away.
        merges = options.merges and not getattr(base, "is_quantized", False)
        return adapted.merge_and_unload() if merges else adapted.get_base_model()

    labels, dropout, trust_remote_code = options.labels, options.dropout, options.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    if labels:
        config.id2label, config.label2id = dict(enumerate(labels)), {name: i for i, name in enumerate(labels)}
    if options.label_kind:
        config.problem_type = PROBLEM_TYPES[options.label_kind]
    for own in (config, config.get_text_config()) if dropout is not None else ():
        for key, value in vars(own).copy().items():
            if ("dropout" in key or key.endswith("drop")) and type(value) is float:
                setattr(own, key, dropout)
    dtype = torch.float32 if options.is_trained and not options.lora else options.dtype
    quantizing = (
        {}
        if files.is_quantized
        else {"quantization_config": quantization_config(options.quantize, dtype, files.family)}
    )
    with _without_adapter(files.folder) as folder:
        weights = model_class(config, files.family).from_pretrained(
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


def _merge_rows(model: Any) -> None:
    """An adapter's rows only replace those of the tables, so this rounds nothing that was not rounded in training."""
    from peft.utils.other import TrainableTokensWrapper

    for name, layer in list(model.named_modules()):
        if isinstance(layer, TrainableTokensWrapper):
            model.set_submodule(name, layer.unload_and_optionally_merge_module(True, False, None))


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
