"""A model's greedy answer to one prompt."""

import torch

from retorta_ml.data.tokenizing import Encoder
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network


def stop_at_end_of_turn(network: Network, encoder: Encoder) -> None:
    """Have `generate` stop at what the model has learned to end with, which in a template need not be its EOS."""
    if network.family == "classifier":
        return
    config, ends = network.module.generation_config, {encoder.tokenizer.eos_token_id, encoder.end_of_turn()} - {None}
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if not ends <= set(own):
        config.eos_token_id = sorted({*own, *ends} - {None})


@torch.no_grad()
def answer(network: Network, prompt: list[int], new_tokens: int, spoken_as: Model) -> str | None:
    """None if the prompt leaves no room. `spoken_as` has the tokenizer, the end of turn and the classes."""
    positions = getattr(network.module.config.get_text_config(), "max_position_embeddings", None)
    if network.family == "causal" and positions and (new_tokens := min(new_tokens, positions - len(prompt))) < 1:
        return None
    module, ids = network.module.eval(), torch.tensor([prompt], device=network.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with network.unpacked(), network.autocast():
        if network.family == "classifier":
            return (spoken_as.labels or [])[int(module(**inputs).logits.argmax())]
        ends = spoken_as.network.module.generation_config.eos_token_id
        output = module.generate(
            **inputs, max_new_tokens=new_tokens, eos_token_id=ends, do_sample=False, num_beams=1, use_cache=True
        )[0]
    written = (output[len(prompt) :] if network.family == "causal" else output).tolist()
    return str(spoken_as.tokenizer.decode(written, skip_special_tokens=True))
