"""Ways of training that cannot work, refused before the queue. Nothing here imports torch."""

from launcher.api import Config, Preflight, RequestError


def check_ranks(config: Config) -> None:
    if config.gpus and config.device != "cpu" and config.ranks_per_node > config.gpus:
        raise RequestError(
            f"{config.ranks_per_node} ranks cannot share {config.gpus} GPU(s), as NCCL takes one for each: "
            "drop ranks=, or ask for as many gpus=."
        )


def check_method(config: Config) -> None:
    check_ranks(config)
    train = config.train
    if train.patience and config.refit.every_samples and config.refit.mode != "never":
        raise RequestError("train.patience compares losses, which refit.every_samples would change: drop one of them.")
    if train.quantize != "none" and not train.lora_rank:
        raise RequestError("Quantized weights cannot be trained, only adapted: set train.lora_rank=auto.")
    if train.parallel == "fsdp" and config.world_size > 1 and not can_shard(train.quantize, train.optimizer):
        setting = (
            f"train.quantize={train.quantize}" if train.quantize != "none" else f"train.optimizer={train.optimizer}"
        )
        raise RequestError(f"{setting} packs values in blocks, which train.parallel=fsdp cannot cut: drop one of them.")


def can_shard(quantize: str, optimizer: str) -> bool:
    return quantize == "none" and not optimizer.endswith("_8bit")


def note_idle_ranks(preflight: Preflight) -> None:
    batch_size, count = preflight.config.train.batch_size, preflight.config.world_size
    if batch_size < count:
        preflight.notes.append(
            f"A step's {batch_size} example(s) leave {count - batch_size} of the {count} ranks without one: "
            "train.batch_size counts over all ranks, so raise it."
        )
