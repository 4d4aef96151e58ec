"""What a model of any architecture consists of, counted by building it without weights.

That takes torch and several seconds, so before the queue another process does it, once for each config.
"""

import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.api import whole_folder
from retorta_ml.context import first_line
from retorta_ml.data.examples import Family

_LAYOUT_VERSION = 1
_MOST_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class Census:
    config: dict[str, Any]
    """With the defaults that its file leaves out."""
    parameters: int
    linear_layers: list[list[int]]
    """The values that each reads and writes, but for the output layer."""
    in_experts: int
    is_tied: bool
    adaptable: list[str]
    """The names of the layers that LoRA can adapt."""
    can_be_cut: bool | None
    """None unless it was asked."""


class CannotBuild(Exception):
    """With transformers' reason."""


def take_census(config: Mapping[str, Any], family: Family, *, tries_cutting: bool = False) -> Census | None:
    """None if transformers is not installed here, or does not answer."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return None
    question = json.dumps([config, family, tries_cutting], sort_keys=True)
    key = hashlib.sha256(f"{_LAYOUT_VERSION} {importlib.metadata.version('transformers')} {question}".encode())
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    file = state / "retorta" / "census" / key.hexdigest()[:24] / "census.json"
    try:
        answer = file.read_text(encoding="utf-8") if file.is_file() else _ask(question)
        found = json.loads(answer)
    except (OSError, ValueError, subprocess.SubprocessError):  # as under a login node's limits
        return None
    if not file.is_file():
        with suppress(OSError), whole_folder(file.parent, replace=False) as draft:  # a home may be full
            (draft / file.name).write_text(answer, encoding="utf-8")
    if isinstance(found, str):
        raise CannotBuild(found)
    return Census(**found)


def _ask(question: str) -> str:
    if "torch" in sys.modules:
        return _answer(question)
    return subprocess.run(
        [sys.executable, "-m", __name__],
        input=question,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=_MOST_SECONDS,
        check=True,
    ).stdout.splitlines()[-1]


def _answer(question: str) -> str:
    import torch
    import transformers

    from retorta_ml.models.layers import survives_cutting
    from retorta_ml.models.loading import model_class
    from retorta_ml.models.lora import spared_by_lora

    values, family, tries_cutting = json.loads(question)
    values.pop("quantization_config", None)
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        return json.dumps("it does not know this architecture")
    try:
        with tempfile.TemporaryDirectory() as folder:  # only from a file does it read an infinite value back
            Path(folder, "config.json").write_text(json.dumps(values))
            config = transformers.CONFIG_MAPPING[values["model_type"]].from_pretrained(folder)
        with torch.device("meta"):
            model = model_class(config, family).from_config(config)
    except Exception as error:  # each architecture refuses a config in its own way
        return json.dumps("it has no such class" if "Unrecognized config" in str(error) else first_line(error))
    output, text = model.get_output_embeddings(), config.get_text_config()
    linear = torch.nn.Linear, transformers.pytorch_utils.Conv1D
    named = {name: layer for name, layer in model.named_modules() if isinstance(layer, linear) and layer is not output}
    layers, spared = named.values(), spared_by_lora(model)
    experts = [name for name, _ in model.named_parameters() if ".experts." in name]
    # peft knows fused experts by the names that their layers once had.
    former = ["gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate"] * bool(experts)
    usual = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")  # whatever it calls them
    census = Census(
        config=text.to_dict() | {name: value for name in usual if type(value := getattr(text, name, None)) is int},
        parameters=model.num_parameters(),
        linear_layers=[
            [layer.in_features, layer.out_features] if isinstance(layer, torch.nn.Linear) else [layer.nx, layer.nf]
            for layer in layers
        ],
        in_experts=sum(model.get_parameter(name).numel() for name in experts),
        adaptable=[name for name in named if not (spared and re.fullmatch(spared, name))] + former,
        can_be_cut=survives_cutting(model) if tries_cutting else None,
        is_tied=output is None or getattr(output, "weight", None) is getattr(model.get_input_embeddings(), "weight", 0),
    )
    return json.dumps(dataclasses.asdict(census), default=str)


if __name__ == "__main__":
    print(_answer(sys.stdin.read()))
