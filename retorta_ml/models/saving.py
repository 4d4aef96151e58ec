"""Saving a result in a form that plain `from_pretrained` loads."""

import json
import shutil
from pathlib import Path

from safetensors.torch import save_model
from torch import nn

from retorta_ml.models.loading import Model
from retorta_ml.models.locate import BASE_RECORD
from retorta_ml.models.lora import save_adapter

_PROCESSOR_FILES = "*processor_config.json"


def write_model(model: Model | nn.Module, folder: Path, final: Path | None = None) -> None:
    """A whole model; or under LoRA an adapter that names its base. `folder` may be a draft of `final`."""
    if isinstance(model, nn.Module):
        save_model(model, str(folder / "model.safetensors"))
        return
    network, files = model.network, model.files
    is_quantized = getattr(network.module, "is_quantized", False)
    with network.unpacked():
        if network.family == "classifier" and not model.labels:
            network.module.base_model.save_pretrained(folder)  # its head was never trained
        elif model.adapter is None:
            network.module.save_pretrained(folder)
        elif not model.base_is_altered:
            rows = network.new_rows.earlier if network.new_rows else []
            save_adapter(model.adapter, folder, files.name, files.revision, rows)
            (folder / BASE_RECORD).write_text(json.dumps({"weights": files.weights_pin}) + "\n", encoding="utf-8")
        elif network.dtype.itemsize == 2 or is_quantized:
            # Merging would round the adapter, so the altered base is saved beside it.
            save_adapter(model.adapter, folder, str(final or folder), None)
            # transformers cannot undo the conversion by which it read weights that were stored in 4 bits.
            model.adapter.unload().save_pretrained(folder, save_original_format=not files.is_quantized)
        else:
            model.adapter.merge_and_unload().save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    for file in (files.base or files).folder.glob(_PROCESSOR_FILES):  # so that a model that saw still can
        shutil.copyfile(file, folder / file.name)
