"""Saving a result in a form that plain `from_pretrained` loads."""

from pathlib import Path

from launcher.api import Job
from retorta_ml.distributed import ranks
from retorta_ml.distributed.sharding import gather_on_first
from retorta_ml.models.loading import Model


def save_result(job: Job, model: Model) -> None:
    """A whole model; or under LoRA an adapter that names its base, as long as that base is unaltered."""
    gather_on_first(model.network.model)
    if ranks.own():
        return
    with job.saving_model() as folder, model.network.unpacked():
        if model.network.family == "classifier" and not model.labels:
            model.network.model.base_model.save_pretrained(folder)  # its head was never trained
        elif model.adapter is None:
            model.network.model.save_pretrained(folder)
        elif not model.base_is_altered:
            _save_adapter(model, folder)
        elif model.network.dtype.itemsize == 2 or model.is_quantized:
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
