"""A few generated answers, since a loss does not show what a model says."""

import itertools
from typing import Any

import torch

from jobs.data.encoding import Encoder
from jobs.data.splits import Split
from jobs.models.loading import Model
from launcher.api import Job

_NEW_TOKENS, _DEBUG_NEW_TOKENS = 48, 8


def show_samples(job: Job, split: Split, encoder: Encoder, model: Model) -> None:
    if model.network.family == "classifier":
        return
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
    own: Any = network.model.generation_config.eos_token_id
    ends = {*(own if isinstance(own, list) else [own]), model.tokenizer.eos_token_id} - {None}
    with network.unpacked(), network.autocast():
        output = network.model.eval().generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=new_tokens,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            eos_token_id=sorted(ends) or None,
        )[0]
    written = (output[len(ids) :] if network.family == "causal" else output).tolist()
    return str(model.tokenizer.decode(written, skip_special_tokens=True))
