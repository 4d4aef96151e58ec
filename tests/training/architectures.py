"""A tiny random model of each architecture in wide use."""

import torch
import transformers

from retorta_ml.models.loading import model_class

VOCABULARY = 400
_IDS = dict(vocab_size=VOCABULARY, pad_token_id=0, eos_token_id=1, bos_token_id=2)
_ENCODER = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_hidden_layers=2)
_GROUPED = _ENCODER | dict(num_key_value_heads=2)
_DECODER = _GROUPED | dict(head_dim=8)
_ROUTED = dict(num_experts_per_tok=2, output_router_logits=True, router_aux_loss_coef=0.5)
_QWEN_MOE = _ROUTED | dict(num_experts=4, moe_intermediate_size=16)
_LATENT = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8)
_SHARED = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, first_k_dense_replace=1)
_SHARED |= dict(n_group=1, topk_group=1)
_MAMBA_2 = dict(mamba_n_heads=4, mamba_d_head=16, mamba_d_state=4, mamba_n_groups=1, mamba_chunk_size=8)
_DELTA = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
_DELTA |= dict(layer_types=["linear_attention", "full_attention"])
_PER_LAYER = dict(vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=8, num_kv_shared_layers=0)
_T5 = dict(d_model=32, d_kv=8, d_ff=48, num_heads=4, num_layers=2, decoder_start_token_id=0)
_BART = dict(d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=48, decoder_ffn_dim=48)
_BART |= dict(decoder_start_token_id=1, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
_VISION |= dict(image_size=16, patch_size=8)
_SECTIONS = dict(rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]})

CAUSAL = {
    "llama": _DECODER,
    "mistral": _DECODER | dict(sliding_window=6),
    "qwen2": _GROUPED,
    "qwen3": _DECODER,
    "gemma": _DECODER,
    "gemma2": _DECODER | dict(attn_logit_softcapping=0.5, final_logit_softcapping=2.0, query_pre_attn_scalar=8),
    "gemma3_text": _DECODER | dict(sliding_window=6),
    "gemma4_text": _DECODER | _PER_LAYER | dict(global_head_dim=8),
    "phi": _ENCODER,
    "phi3": _GROUPED,
    "olmo2": _GROUPED,
    "granite": _GROUPED | dict(logits_scaling=4.0, attention_multiplier=0.3),
    "cohere": _GROUPED | dict(logit_scale=0.25),
    "smollm3": _GROUPED,
    "starcoder2": _GROUPED,
    "stablelm": _GROUPED,
    "glm4": _DECODER,
    "gpt2": dict(n_embd=32, n_head=4, n_layer=2),
    "gpt_neox": _ENCODER,
    "gpt_neo": dict(
        hidden_size=32, num_heads=4, num_layers=2, attention_types=[[["global", "local"], 1]], window_size=6
    ),
    "gptj": dict(n_embd=32, n_head=4, n_layer=2, rotary_dim=4),
    "gpt_bigcode": dict(n_embd=32, n_head=4, n_layer=2),
    "opt": dict(hidden_size=32, ffn_dim=48, num_attention_heads=4, num_hidden_layers=2, word_embed_proj_dim=32),
    "bloom": dict(hidden_size=32, n_head=4, n_layer=2),
    "falcon": dict(hidden_size=32, num_attention_heads=4, num_hidden_layers=2),
    "mixtral": _DECODER | _ROUTED | dict(num_local_experts=4),
    "qwen2_moe": _GROUPED | _QWEN_MOE | dict(shared_expert_intermediate_size=16),
    "qwen3_moe": _DECODER | _QWEN_MOE,
    "olmoe": _GROUPED | _ROUTED | dict(num_experts=4),
    "granitemoe": _GROUPED | _ROUTED | dict(num_local_experts=4),
    "gpt_oss": _DECODER | _ROUTED | dict(num_local_experts=4, sliding_window=4096),
    "deepseek_v3": _ENCODER | _LATENT | _SHARED | dict(num_key_value_heads=4),
    "mamba": dict(hidden_size=32, num_hidden_layers=2, state_size=4),
    "mamba2": dict(
        hidden_size=32, num_hidden_layers=2, state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=8
    ),
    "jamba": _GROUPED | _ROUTED | dict(num_experts=4, attn_layer_period=2, attn_layer_offset=1, mamba_d_state=4),
    "falcon_h1": _DECODER | _MAMBA_2 | dict(mamba_d_ssm=64),
    "lfm2": _DECODER | dict(layer_types=["conv", "full_attention"]),
    "qwen3_next": _DECODER | _DELTA | _QWEN_MOE | dict(shared_expert_intermediate_size=16),
}
SEEING = {
    "gemma3": dict(text_config=_IDS | _DECODER, vision_config=_VISION, mm_tokens_per_image=4),
    "llava": dict(text_config=_IDS | _DECODER | dict(model_type="llama"), vision_config=_VISION),
    "mistral3": dict(text_config=_IDS | _DECODER, vision_config=_VISION | dict(head_dim=8)),
    "qwen2_vl": dict(
        text_config=_IDS | _GROUPED | _SECTIONS, vision_config=dict(depth=1, embed_dim=16, hidden_size=32, num_heads=2)
    ),
}
SEQ2SEQ = {"t5": _T5, "mt5": _T5, "bart": _BART, "mbart": _BART, "m2m_100": _BART, "marian": _BART, "pegasus": _BART}
CLASSIFIERS = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "xlm-roberta": _ENCODER,
    "distilbert": dict(dim=32, hidden_dim=48, n_heads=4, n_layers=2),
    "electra": _ENCODER | dict(embedding_size=16),
    "deberta-v2": _ENCODER | dict(relative_attention=True, pos_att_type=["p2c", "c2p"], pooler_hidden_size=32),
    "modernbert": _ENCODER | dict(classifier_pooling="mean", cls_token_id=2, sep_token_id=1),
    "albert": _ENCODER | dict(embedding_size=16),
    "mpnet": _ENCODER,
}
ALL = CAUSAL | SEEING | SEQ2SEQ | CLASSIFIERS


def family_of(kind):
    return "seq2seq" if kind in SEQ2SEQ else "classifier" if kind in CLASSIFIERS else "causal"


def build(kind, **changes):
    """With weights as large as trained ones, at which caps, biases and positions all tell."""
    values = ({} if kind in SEEING else _IDS) | ({"num_labels": 3} if kind in CLASSIFIERS else {}) | ALL[kind] | changes
    config = transformers.AutoConfig.for_model(kind, **values)
    torch.manual_seed(0)
    model = model_class(config, family_of(kind)).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return model
