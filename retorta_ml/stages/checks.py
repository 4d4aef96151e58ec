"""What is checked of a training job before it is queued. Nothing here imports torch."""

from collections.abc import Collection

from launcher.api import Config, Preflight, RequestError, Train, suggest
from retorta_ml.data.examples import SHAPES, Example, Family, label_kind
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.memory.estimate import Method
from retorta_ml.models.languages import check_languages
from retorta_ml.models.locate import ModelFiles
from retorta_ml.stages.architecture_checks import check_architecture, check_cutting, check_lora
from retorta_ml.stages.class_weights import check_class_weights
from retorta_ml.stages.inputs import (
    PACKAGES,
    DataSample,
    check_data,
    pin_model,
    sample_source,
)
from retorta_ml.stages.label_kinds import settle_label_kind
from retorta_ml.stages.metric_checks import answer_figures, check_metrics
from retorta_ml.stages.program.command import pin_data_files
from retorta_ml.stages.token_checks import check_tokens, note_lost_tokens
from retorta_ml.tasks import figures_of

_NEEDS = {
    "causal": "a causal model, which learns from prompts and responses, text or messages",
    "seq2seq": "an encoder-decoder, which learns from prompts and responses",
    "classifier": "an encoder, which learns from texts and labels",
}


def check_training(preflight: Preflight, key: str | None = None, *, figures: Collection[str] = ()) -> None:
    """Refuse settings that cannot work, and pin the data. With a `key`, also pin the model that `job.KEY` names.

    `figures` are those that a task of the job's own adds, so that `train.best_by` may name them.
    """
    if key is None:
        _check_steps(preflight)
        preflight.packages += ["torch", "transformers"]
        pin_data_files(preflight)
        return check_plain_settings(preflight.config.train)
    check_settings(preflight)
    settle_label_kind(preflight, key, "data.train")
    data = check_data(preflight)
    check_class_weights(preflight, data)
    check_trainable(preflight, files := check_model(preflight, key, data))
    if not data.is_guess:
        check_figures(preflight, files.family, data, figures)
    return None


def check_settings(preflight: Preflight, *, quantizes: bool = False) -> None:
    """Of any transformer's training. `quantizes` tells of a second model that is stored in few bits."""
    config, train = preflight.config, preflight.config.train
    _check_steps(preflight)
    # An 8-bit optimizer can fall back to 32 bits, but not where the plan chose it for lack of memory.
    needs_8bit_state = "train.optimizer" in config.planned and train.optimizer.endswith("_8bit")
    preflight.packages += PACKAGES + ["bitsandbytes"] * (needs_8bit_state or quantizes or train.quantize != "none")


def _check_steps(preflight: Preflight) -> None:
    config, train = preflight.config, preflight.config.train
    check_method(config)
    if train.batch_size < config.world_size:
        preflight.notes.append(
            f"A step's {train.batch_size} example(s) leave {config.world_size - train.batch_size} of the "
            f"{config.world_size} ranks without one: train.batch_size counts over all ranks, so raise it."
        )


def check_best_by(config: Config, figures: Collection[str]) -> None:
    train = config.train
    if train.best_by and train.followed_figure not in figures:
        cause = "would choose by the test rows" if train.best_by.startswith("test_") else "is no figure of this run"
        raise RequestError(f"train.best_by={train.best_by} {cause}: {suggest(train.followed_figure, set(figures))}")


def check_figures(preflight: Preflight, family: Family, data: DataSample, own: Collection[str]) -> None:
    config = preflight.config
    check_metrics(preflight, family, data.examples)
    of_task, of_answers = (
        [*figures_of(family, label_kind(data.examples)), *own],
        answer_figures(config, family, data.examples),
    )
    check_best_by(config, [*of_answers, *of_task])
    if config.train.best_by and config.train.followed_figure not in of_task and config.eval.examples == 0:
        raise RequestError(f"train.best_by={config.train.best_by} needs answers: drop it, or eval.examples=0.")
    is_written = config.data.test and config.eval.answer_test and of_answers and family != "classifier"
    if is_written and len(sample_source(preflight, config.data, "data.test").examples) >= SAMPLE_ROWS:
        preflight.notes.append(
            f"The run ends by answering all of data.test, which has {SAMPLE_ROWS:,} rows or more. An answer takes "
            "several times as long as training on it: allow time for that, or set eval.answer_test=false."
        )


def check_refit(preflight: Preflight, key: str = "model") -> None:
    """As `check_training`, for a job that only grows the vocabulary."""
    config = preflight.config
    if config.refit.every_samples:
        raise RequestError("job=refit does not train, so refit.every_samples has nothing to count: drop it.")
    check_ranks(config)
    if config.world_size > 1 and config.train.parallel != "fsdp":
        preflight.notes.append(
            "job=refit trains nothing, so one rank is as quick: more only help with train.parallel=fsdp."
        )
    preflight.packages += PACKAGES
    check_data(preflight)
    if pin_model(preflight, key).is_quantized:
        raise RequestError(f"job.{key} is stored quantized: refit its unquantized model.")


def check_method(config: Config) -> None:
    check_ranks(config)
    train = config.train
    if (train.patience or train.best_by) and config.refit.every_samples and config.refit.mode != "never":
        key = "train.patience compares losses" if train.patience else "train.best_by goes back to a vocabulary"
        raise RequestError(f"{key}, which refit.every_samples would change: drop one of them.")
    if train.quantize != "none" and not train.lora_rank:
        raise RequestError("Quantized weights cannot be trained, only adapted: set train.lora_rank=auto.")
    if train.parallel == "fsdp" and config.world_size > 1 and not Method.of(train).can_shard:
        setting = (
            f"train.quantize={train.quantize}" if train.quantize != "none" else f"train.optimizer={train.optimizer}"
        )
        raise RequestError(f"{setting} packs values in blocks, which train.parallel=fsdp cannot cut: drop one of them.")


def check_ranks(config: Config) -> None:
    if config.gpus and config.device != "cpu" and config.ranks_per_node > config.gpus:
        raise RequestError(
            f"{config.ranks_per_node} ranks cannot share {config.gpus} GPU(s), as NCCL takes one for each: "
            "drop ranks=, or ask for as many gpus=."
        )


def check_plain_settings(train: Train) -> None:
    asked = {"lora_rank": train.lora_rank, "dropout": train.dropout is not None, "parallel": train.parallel == "fsdp"}
    more = {"gradient_checkpointing": train.gradient_checkpointing, "class_weights": train.class_weights}
    more |= {name: getattr(train, name) for name in ("lora_alpha", "lora_dropout", "lora_targets")}
    for name, is_asked in (asked | more).items():
        if is_asked:
            raise RequestError(
                f"train.{name}={getattr(train, name)} is for transformers, and this job has none: drop it."
            )


def check_model(preflight: Preflight, key: str, data: DataSample, *, is_teacher: bool = False) -> ModelFiles:
    """Pin a model, and see that it suits the data."""
    config, files, label = preflight.config, pin_model(preflight, key), f"job.{key}"
    check_shape(files, data, label, is_teacher=is_teacher)
    if files.max_positions and config.data.max_length > files.max_positions:
        raise RequestError(
            f"{label} reads {files.max_positions} tokens at most: set data.max_length={files.max_positions}."
        )
    check_precision(config, files, label)
    check_architecture(preflight, files, label)
    check_languages(files, config.data, label, may_lack=is_teacher)
    if files.family == "causal" and _prompts_fill(data.examples, files, config.data.max_length):
        raise RequestError(
            f"The prompts alone fill data.max_length={config.data.max_length} tokens, which leaves no answer "
            "to learn: raise it, or shorten them."
        )
    check_tokens(preflight, files, data, label)
    if not is_teacher:
        note_lost_tokens(preflight, files, data)
    return files


def check_shape(files: ModelFiles, data: DataSample, label: str, *, is_teacher: bool = False) -> None:
    shape, columns = data.columns.shape, data.columns.describe()
    if shape not in SHAPES[files.family] and not data.is_guess:
        raise RequestError(f"{label} is {_NEEDS[files.family]}, but the data has {columns}: change one of them.")
    needs_template = shape == "messages" or any(example.uses_tools() for example in data.examples)
    if needs_template and not files.has_chat_template and not is_teacher:
        raise RequestError(
            f"{label} has no chat template to write messages with: choose an instruct model, or take its template "
            "with data.chat_template=OWNER/MODEL."
        )


def check_precision(config: Config, files: ModelFiles, label: str) -> None:
    if config.train.precision == "fp16" and files.overflows_fp16:
        raise RequestError(f"{label} is a T5, which overflows fp16: use train.precision=bf16 or fp32.")


def _prompts_fill(examples: list[Example], files: ModelFiles, max_length: int) -> bool:
    prompts = [example.prompt or (example.texts()[0] if example.messages else "") for example in examples]
    tokenizer_file = files.tokenizer_folder / "tokenizer.json"
    # A token has at least a byte, so the tokenizer seldom has to be loaded.
    if any(len(prompt.encode()) < max_length for prompt in prompts) or not tokenizer_file.is_file():
        return False
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_padding()
    return all(len(tokenizer.encode(prompt[: 20 * max_length])) >= max_length for prompt in prompts)


def check_trainable(preflight: Preflight, files: ModelFiles, *, is_cut: bool = False) -> None:
    config = preflight.config
    check_lora(preflight, files)
    if (method := files.config.get("quantization_config", {}).get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise RequestError(
            f"{files.name} is stored in {method}, through which no gradient passes: start from its unquantized "
            "model, with train.quantize=4bit if memory is short."
        )
    if is_cut:
        check_cutting(preflight, files)
    if files.is_quantized and (files.base or is_cut or not config.train.lora_rank):
        way = "start from its unquantized model" if files.base or is_cut else "adapt it with train.lora_rank=16"
        raise RequestError(f"{files.name} is stored quantized, so its weights cannot be trained: {way}.")
    if config.train.quantize != "none" and (files.base or is_cut):
        raise RequestError(
            "A LoRA result or a cut model is saved with its adapter merged, which quantized weights cannot hold: "
            "drop train.quantize."
        )
