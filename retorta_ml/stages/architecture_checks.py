"""Whether transformers can build a model, and has the layers that LoRA is to adapt. No torch in this process."""

from launcher.api import Preflight, RequestError, suggest
from retorta_ml.memory.census import CannotBuild, Census, take_census
from retorta_ml.memory.shapes import read_shape
from retorta_ml.models.locate import ModelFiles

_AS = {"causal": "a model that writes text", "seq2seq": "an encoder-decoder of text", "classifier": "a text classifier"}


def check_architecture(preflight: Preflight, files: ModelFiles, label: str) -> None:
    if files.needs_own_code or _is_usual(files):
        return
    try:
        preflight.once(take_census, files.config, files.family)
    except CannotBuild as error:
        cause = (
            f"transformers cannot load {label}, a {files.config.get('model_type')}, as {_AS[files.family]} ({error})"
        )
        if preflight.config.env.is_current:
            raise RequestError(f"{cause}: choose another model, or upgrade transformers if this one is new.") from None
        preflight.notes.append(f"Warning: here, {cause}. The job fails unless its environment has a newer one.")


def check_lora(preflight: Preflight, files: ModelFiles) -> None:
    train = preflight.config.train
    given = [name for name in ("lora_alpha", "lora_dropout", "lora_targets") if getattr(train, name)]
    if given and not train.lora_rank:
        raise RequestError(f"train.{given[0]} is a setting of LoRA: add train.lora_rank=16, or drop it.")
    targets = [target for target in train.lora_targets if target != "all-linear"]
    if not (targets and (census := _census(preflight, files))):
        return
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in census.adaptable):
            hint = suggest(target, {name.rpartition(".")[2] for name in census.adaptable})
            raise RequestError(f"train.lora_targets has {target}, which LoRA cannot adapt in {files.name}: {hint}")


def check_cutting(preflight: Preflight, files: ModelFiles) -> None:
    census = None if _is_usual(files) else _census(preflight, files, tries_cutting=True)
    if files.text_config.get("num_kv_shared_layers") or (census and not census.can_be_cut):
        raise RequestError(
            f"The layers of {files.name} depend on their places, so a cut one would not load: name a smaller model "
            "with job.student, in place of job.student_layers."
        )


def _is_usual(files: ModelFiles) -> bool:
    """For these, a submission need not wait for a census."""
    shape = read_shape(files.config, files.family)
    return bool(shape and shape.is_usual)


def _census(preflight: Preflight, files: ModelFiles, **options: bool) -> Census | None:
    try:
        return None if files.needs_own_code else preflight.once(take_census, files.config, files.family, **options)
    except CannotBuild:
        return None
