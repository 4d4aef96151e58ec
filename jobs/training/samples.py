"""A few generated answers, since a loss does not show what a model says."""

import itertools

import torch

from jobs.data.encoding import Encoder
from jobs.data.splits import Split
from jobs.models.loading import Model
from launcher.api import Job

_NEW_TOKENS, _DEBUG_NEW_TOKENS = 48, 8


def stop_at_end_of_turn(model: Model, encoder: Encoder) -> None:
    """Have `generate` stop at what the model has learned to end with, which in a template need not be its EOS."""
    if model.network.family == "classifier":
        return
    config = model.network.model.generation_config
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if not {model.tokenizer.eos_token_id, encoder.end_of_turn()} - {None} <= set(own):
        config.eos_token_id = sorted({*own, model.tokenizer.eos_token_id, encoder.end_of_turn()} - {None})


def show_samples(job: Job, split: Split, encoder: Encoder, model: Model) -> None:
    if model.network.family == "classifier":
        return
    try:
        _show_samples(job, split, encoder, model)
    except Exception as error:  # a trained model is not to be lost over its illustrations
        job.warn(f"No sample answers could be generated: {error!r}")


def _show_samples(job: Job, split: Split, encoder: Encoder, model: Model) -> None:
    new_tokens = _DEBUG_NEW_TOKENS if job.config.debug else _NEW_TOKENS
    asked = (encoder.encode_prompt(example) for example in split if encoder.encode([example])[0].target_count)
    for ids, prompt, expected in itertools.islice(asked, job.config.train.samples):
        room = min(new_tokens, (model.files.max_positions or 2**31) - len(ids))
        if model.network.family == "causal" and room < 1:
            continue
        answer = generate(model, ids, new_tokens if model.network.family == "seq2seq" else room)
        job.event("sample", f"{prompt[-100:]!r} -> {answer!r}", prompt=prompt, answer=answer, expected=expected)


@torch.no_grad()
def generate(model: Model, ids: list[int], new_tokens: int) -> str:
    network = model.network
    inputs = torch.tensor([ids], device=network.device)
    with network.unpacked(), network.autocast():
        output = network.model.eval().generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=new_tokens,
            do_sample=False,
            num_beams=1,
            use_cache=True,
        )[0]
    written = (output[len(ids) :] if network.family == "causal" else output).tolist()
    return str(model.tokenizer.decode(written, skip_special_tokens=True))
