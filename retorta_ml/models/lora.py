"""Giving a model an adapter, and saving one that peft loads."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from launcher.api import JobError
from retorta_ml.context import first_line
from retorta_ml.data.examples import Family
from retorta_ml.models.layers import other_senses

_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}


@dataclasses.dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float | None = None
    dropout: float | None = None
    targets: Sequence[str] = ()


def spared_by_lora(model: Any) -> str | None:
    """A pattern for the names of the layers that an adapter would not reach."""
    # A state-space layer hands this weight straight to its kernel.
    mixers = [f"{name}.out_proj" for name, module in model.named_modules() if hasattr(module, "conv1d")]
    spared = [*other_senses(model), *mixers]
    return rf"({'|'.join(map(re.escape, spared))})(\..*)?" if spared else None


def add_lora(weights: Any, family: Family, lora: Lora) -> Any:
    import peft

    alpha = lora.alpha or 2 * lora.rank
    config = peft.LoraConfig(
        task_type=_TASKS[family],
        r=lora.rank,
        lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout or 0.0,
        target_modules=[target for target in lora.targets if target != "all-linear"] or "all-linear",
        exclude_modules=spared_by_lora(weights),
        fan_in_fan_out=any(isinstance(module, transformers.pytorch_utils.Conv1D) for module in weights.modules()),
    )
    try:
        adapter = peft.get_peft_model(weights, config)
    except ValueError as error:
        raise JobError(f"LoRA cannot adapt these layers ({first_line(error)}): check train.lora_targets.") from None
    for parameter in weights.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for layer in weights.modules():
        if hasattr(layer, "cast_input_dtype_enabled"):  # to the adapter's fp32, which autocast would only cast back
            layer.cast_input_dtype_enabled = False
    return adapter


def save_adapter(adapter: Any, folder: Path, base: str, revision: str | None, rows: Sequence[int] = ()) -> None:
    """`rows` of the tables were trained too. The adapter is then taken off its model."""
    adapter = _with_rows(adapter, list(rows)) if rows else adapter
    config = adapter.peft_config["default"]
    config.base_model_name_or_path, config.revision = base, revision
    adapter.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form
    if adapter.get_base_model().can_generate():
        adapter.get_base_model().generation_config.save_pretrained(folder)


def _with_rows(adapter: Any, rows: list[int]) -> Any:
    """As peft's trainable tokens, which start as the rows that the tables have, and replace those of the base."""
    import peft

    trained = {name: weight.data for name, weight in adapter.named_parameters() if "lora_" in name}
    config, model = copy.deepcopy(adapter.peft_config["default"]), adapter.unload()
    tables = {layer.weight: layer for layer in (model.get_output_embeddings(), model.get_input_embeddings())}.values()
    config.trainable_token_indices = {name: rows for name, layer in model.named_modules() if layer in tables}
    vars(model).pop("peft_config", None)
    again = peft.get_peft_model(model, config)
    for name, weight in trained.items():
        again.get_parameter(name).data = weight
    return again
