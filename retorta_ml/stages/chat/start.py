"""From a model's name to a conversation, saying first what that costs. torch is imported as late as possible."""

import contextlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

from launcher.api import Chat, Config, JobError, RequestError
from retorta_ml.context import first_line
from retorta_ml.models.languages import answer_in_target_language, check_languages
from retorta_ml.models.locate import ModelFiles, locate
from retorta_ml.stages.chat import terminal
from retorta_ml.stages.chat.cost import Cost, estimate_cost
from retorta_ml.stages.inference_checks import NEW_TOKENS
from retorta_ml.stages.inputs import as_configured

if TYPE_CHECKING:
    from retorta_ml.generation.conversation import Conversation

_VALUE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


def chat(config: Config, settings: Any, options: Chat, key: str = "model") -> int:
    """Talk to the model that the setting `job.KEY` names. Return the command's exit status."""
    name, quantize = getattr(settings, key), settings.quantize
    _check_packages()
    files = as_configured(locate(name, "model", download=False), config.data)
    check_languages(files, config.data, files.name)
    _check_model(files, settings, options)
    cost = estimate_cost(files, quantize)
    device, precision = _choose_device(config, files, cost, options)
    if options.on_login_node and cost.is_large(_VALUE_BYTES[precision]) and not _may_load(cost, precision, options):
        return 1
    with contextlib.redirect_stdout(sys.stderr):  # where a library prints, the answers must stay alone
        files = as_configured(locate(name, "model", pin=files.pin if files.revision else None), config.data)
        conversation = _load(files, config, settings, options, device, precision)
    if sys.stdin.isatty() and sys.stdout.isatty():
        return terminal.converse(conversation, config.data)
    return terminal.answer_lines(conversation, config.data)


def _check_packages() -> None:
    if missing := next((name for name in ("torch", "transformers") if not importlib.util.find_spec(name)), None):
        raise RequestError(
            f"A chat runs the model here, and {sys.executable} has no {missing}: "
            "activate the environment that trains, and run `python -m launcher chat` in it."
        )


def _check_model(files: ModelFiles, settings: Any, options: Chat) -> None:
    if files.needs_own_code and not settings.trust_remote_code:
        raise RequestError(f"{files.name} comes with code of its own: if you trust it, add job.trust_remote_code=true.")
    if files.family == "classifier" and not files.labels:
        raise RequestError(f"{files.name} is an encoder that has no classes yet: train it with job=finetune first.")
    if options.system and not (files.family == "causal" and files.has_chat_template):
        raise RequestError(f"{files.name} has no chat template to write a system message with: drop --system.")


def _choose_device(config: Config, files: ModelFiles, cost: Cost, options: Chat) -> tuple[str, str]:
    """With the precision. A login node's GPU is taken only if it is asked for."""
    if config.device == "cuda" or (config.device == "auto" and not options.on_login_node):
        import torch

        from retorta_ml.models.precision import choose_precision

        if torch.cuda.is_available():
            precision = choose_precision(torch.cuda.get_device_capability(), overflows=files.overflows_fp16)[0]
            cost.check_fit(_VALUE_BYTES[precision], torch.cuda.mem_get_info()[0], "the GPU")
            torch.backends.cuda.enable_cudnn_sdp(False)  # which plans anew for each length
            return "cuda:0", precision
        if config.device == "cuda":
            raise RequestError(f"torch finds no GPU here: drop device=cuda, or take one with `{cost.srun(2)}`.")
    if not cost.parameters or cost.memory_bytes(4) <= options.free_bytes:
        return "cpu", "fp32"
    cost.check_fit(2, options.free_bytes, "this machine")
    terminal.tell(f"{files.name} fits only in bf16, which most CPUs are slow at.")
    return "cpu", "bf16"


def _may_load(cost: Cost, precision: str, options: Chat) -> bool:
    value_bytes = _VALUE_BYTES[precision]
    terminal.tell(
        f"This is a login node, which others share. {cost.name} takes {cost.describe(value_bytes, options.cpus)}.\n"
        f"A compute node is much faster: run `{cost.srun(value_bytes)}`, and chat there."
    )
    return options.is_confirmed or not sys.stdin.isatty() or terminal.confirm("Load it here?")


def _load(
    files: ModelFiles, config: Config, settings: Any, options: Chat, device: str, precision: str
) -> "Conversation":
    if sys.stdin.isatty():
        terminal.tell(f"Loading {files.name} on the {'CPU' if device == 'cpu' else 'GPU'}...")
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[variable] = str(options.cpus)  # some libraries start a thread for each core as they are imported
    import torch

    from retorta_ml.generation.answering import Answerer
    from retorta_ml.generation.choosing import Decoding
    from retorta_ml.generation.conversation import Conversation
    from retorta_ml.models.loading import LoadOptions, Model, load_weights
    from retorta_ml.models.network import Network
    from retorta_ml.models.precision import DTYPES

    torch.set_num_threads(options.cpus)
    trusts, quantize = settings.trust_remote_code, settings.quantize
    max_length = min(config.data.max_length, files.max_positions or config.data.max_length)
    try:
        weights, _ = load_weights(files, device, LoadOptions(DTYPES[precision], trusts, files.labels, quantize))
    except (JobError, ModuleNotFoundError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file or an unknown architecture
        raise JobError(f"{files.name} does not load ({first_line(error)}): check its files and the memory.") from None
    network = Network(weights, files.family, DTYPES[precision], max_length)
    model = Model(files, network, files.load_tokenizer(trust_remote_code=trusts), files.labels, quantize)
    answer_in_target_language(weights, model.tokenizer)
    asked = config.generate
    decoding = Decoding(asked.max_new_tokens or NEW_TOKENS, asked.temperature, asked.top_p, config.seed)
    return Conversation(Answerer(model, max_length, decoding), options.system)
