"""Ways of training that cannot work, refused before the queue. Nothing here imports torch."""

from launcher.api import Config, RequestError


def check_one_device(config: Config) -> None:
    if (config.gpus or 0) > 1 or config.nodes > 1:
        raise RequestError("This job uses one GPU on one node, and others would stay idle: ask for gpus=1 nodes=1.")


def check_method(config: Config) -> None:
    check_one_device(config)
    if config.train.patience and config.refit.every_samples and config.refit.mode != "never":
        raise RequestError("train.patience compares losses, which refit.every_samples would change: drop one of them.")
    if config.train.quantize != "none" and not config.train.lora_rank:
        raise RequestError("Quantized weights cannot be trained, only adapted: set train.lora_rank=auto.")
