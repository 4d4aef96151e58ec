"""Saving a result in a form that plain `from_pretrained` loads."""

from pathlib import Path

from safetensors.torch import save_model
from torch import nn

from retorta_ml.models.loading import Model


def write_model(model: Model | nn.Module, folder: Path) -> None:
    """A whole model; or under LoRA an adapter that names its base, as long as that base is unaltered."""
    if isinstance(model, nn.Module):
        save_model(model, str(folder / "model.safetensors"))
        return
    network = model.network
    with network.unpacked():
        if network.family == "classifier" and not model.labels:
            network.module.base_model.save_pretrained(folder)  # its head was never trained
        elif model.adapter is None:
            network.module.save_pretrained(folder)
        elif not model.base_is_altered:
            _save_adapter(model, folder)
        elif network.dtype.itemsize == 2 or getattr(network.module, "is_quantized", False):
            # Merging would round the adapter, so the altered base is saved beside it.
            _save_adapter(model, folder)
            model.adapter.unload().save_pretrained(folder)
        else:
            model.adapter.merge_and_unload().save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)


def _save_adapter(model: Model, folder: Path) -> None:
    config = model.adapter.peft_config["default"]
    config.base_model_name_or_path, config.revision = model.files.name, model.files.revision
    model.adapter.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form
