"""Turning an adapter and its base, quantized or not, into plain weights, and checking that they answer alike."""

import gc
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from launcher.api import JobError
from retorta_ml.context import Reporter
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.export.origin import Origin
from retorta_ml.generation.answering import stop_at_end_of_turn
from retorta_ml.models.loading import Model
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.precision import DTYPES

_PROBE_TEXT = "Não há pão sem fermento. What comes after 1, 2 and 3?"
_PROBES, _PROBE_TOKENS = 3, 48
# As a share of the logits' own spread. Wrong weights are off by about all of it.
_EXACT_LIMIT, _ROUNDED_LIMIT = 1e-3, 0.3


def convert(
    load: Callable[[ModelFiles, torch.dtype, str], Model],
    files: ModelFiles,
    tokenizer: Any,
    origin: Origin,
    precision: str,
    folder: Path,
    reporter: Reporter,
) -> str:
    """Save the model in `folder`, and return a sentence on how near it is to the trained one."""
    warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft says that it mends this
    # An adapter has learned to suit its base as that was in training: rounded to 16 bits, or quantized.
    dtype = DTYPES[origin.precision if files.base else "fp32"]
    network = load(files.base or files, dtype, (files.base and origin.setting("train.quantize")) or "none").network
    is_quantized = getattr(network.module, "is_quantized", False)
    is_exact = dtype == torch.float32 and not is_quantized and precision in ("auto", "fp32")
    tokenizer.save_pretrained(folder)
    texts = [f"{event.get('prompt')}\n{event.get('expected')}" for event in origin.all("sample")[-_PROBES:]]
    probes = [tokenizer(text)["input_ids"][:_PROBE_TOKENS] for text in (*texts, _PROBE_TEXT)]
    with network.unpacked():
        model = network.module
        adapted = _with_adapter(model, files) if files.base else None
        with network.autocast():
            expected = _logits(model, probes)
        _to_plain_fp32(adapted.unload() if adapted else model)
        if files.base:
            _with_adapter(model, files).merge_and_unload()
            # An adapter has no generation config, and its base may not know the template's end of turn.
            stop_at_end_of_turn(network, Encoder(tokenizer, files.family, _PROBE_TOKENS))
        model.to(DTYPES.get(precision, torch.float32)).save_pretrained(folder)

    kind = type(model)
    del network, model, adapted
    gc.collect()
    found = _logits(kind.from_pretrained(folder, dtype=torch.float32), probes)
    return _judge(expected, found, _EXACT_LIMIT if is_exact else _ROUNDED_LIMIT, reporter)


def _with_adapter(model: Any, files: ModelFiles) -> Any:
    """It changes `model` in place."""
    return peft.PeftModel.from_pretrained(model, files.folder, torch_device=str(model.device))


def _to_plain_fp32(model: Any) -> None:
    if getattr(model, "is_quantized", False):
        model.dequantize(torch.float32)
        _restore_transposed_layers(model)
    model.float()


def _restore_transposed_layers(model: Any) -> None:
    """Quantizing makes a Linear of GPT-2's Conv1D, whose weights would then be saved the wrong way round."""
    with torch.device("meta"):
        plain = type(model)(model.config)
    for name, layer in plain.named_modules():
        if isinstance(layer, Conv1D) and isinstance(linear := model.get_submodule(name), torch.nn.Linear):
            layer.weight, layer.bias = torch.nn.Parameter(linear.weight.detach().T.contiguous()), linear.bias
            model.set_submodule(name, layer)


@torch.no_grad()
def _logits(model: Any, probes: list[list[int]]) -> Tensor:
    rows = []
    for ids in probes:
        inputs = torch.tensor([ids], device=model.device)
        decoder = {"decoder_input_ids": inputs} if model.config.is_encoder_decoder else {}
        logits = model.eval()(input_ids=inputs, attention_mask=torch.ones_like(inputs), **decoder).logits
        rows.append(logits.flatten(0, -2).float().cpu())
    every = torch.cat(rows)
    return every - every.mean(-1, keepdim=True)  # a shift changes no answer


def _judge(expected: Tensor, found: Tensor, limit: float, reporter: Reporter) -> str:
    difference = float((found - expected).norm() / expected.norm().clamp(min=1e-2))
    same = int((found.argmax(-1) == expected.argmax(-1)).sum())
    summary = f"its logits differ by {difference:.1e} of their spread, and {same} of {len(found)} predictions agree"
    if not difference <= limit:
        raise JobError(f"The export does not answer as the trained model does ({summary}): use the run's model/.")
    reporter.event("export_check", summary, difference=difference, same=same, predictions=len(found))
    reporter.report(logit_difference=difference)
    return f"Checked against the trained model on a few texts: {summary}."
