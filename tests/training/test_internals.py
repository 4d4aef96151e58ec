"""The internals of other libraries that we touch, for which pyproject.toml has upper bounds.

Most of them would fail in silence if they moved: a setting that nothing reads, or a shortcut that is not taken.
"""

import inspect
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

import tiny
from retorta_ml.models.attention import PACKED_ATTENTION
from retorta_ml.models.compiler import set_up_compiler
from retorta_ml.models.lora import Lora, add_lora
from retorta_ml.models.network import Network
from support import ROOT


@pytest.mark.parametrize("name", ["torch", "transformers", "peft", "bitsandbytes", "huggingface_hub"])
def test_each_has_an_upper_bound(name):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (requirement,) = (each for each in listed if each.name == name)
    assert "<" in {specifier.operator for specifier in requirement.specifier}


def test_flash_attention_takes_its_arguments_in_our_order():
    names = [argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    spans = ["cum_seq_q", "cum_seq_k", "max_q", "max_k"]
    assert names[:11] == ["query", "key", "value", *spans, "dropout_p", "is_causal", "return_debug_mask", "scale"]


def test_the_compiler_has_our_settings(tmp_path, monkeypatch):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, "")  # so that they are restored
    set_up_compiler(tmp_path, 1)
    with pytest.raises(AttributeError):  # so it would have failed on a setting that is gone
        torch._inductor.config.no_such_setting = True


def test_transformers_finds_its_attention_and_its_warning_where_we_replace_them():
    model = tiny.make_model("gpt2")
    assert hasattr(type(model), "warn_if_padding_and_no_attention_mask")
    assert Network(model, "causal", torch.float32, 64).packs
    assert model.config._attn_implementation == PACKED_ATTENTION


def test_peft_names_its_weights_and_casts_as_we_expect():
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_config(tiny.make_model("bert").config)
    size = model.num_parameters()
    add_lora(model, "classifier", Lora(4))
    assert Network(model, "classifier", torch.float32, 64).size() == size
    assert {layer.cast_input_dtype_enabled for layer in model.modules() if hasattr(layer, "lora_A")} == {False}


def test_bitsandbytes_keeps_its_scales_and_its_switch_for_repacking_where_we_look():
    from bitsandbytes import nn

    assert hasattr(nn.Int8Params(torch.ones(2, 2)), "SCB")
    assert hasattr(nn.Linear4bit(64, 64), "support_avx512bf16_for_cpu")
    assert "support_avx512bf16_for_cpu" in inspect.getsource(nn.Linear4bit.forward)
