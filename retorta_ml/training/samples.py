"""A few generated answers, since a loss does not show what a model says."""

import itertools

import numpy as np
import torch

from launcher.api import Job
from retorta_ml.data.encoding import Encoded, Encoder
from retorta_ml.data.examples import Example
from retorta_ml.data.splits import Split
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network
from retorta_ml.training.teacher import Teacher

_NEW_TOKENS, _DEBUG_NEW_TOKENS = 48, 8


def stop_at_end_of_turn(model: Model, encoder: Encoder) -> None:
    """Have `generate` stop at what the model has learned to end with, which in a template need not be its EOS."""
    if model.network.family == "classifier":
        return
    config = model.network.model.generation_config
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if not {model.tokenizer.eos_token_id, encoder.end_of_turn()} - {None} <= set(own):
        config.eos_token_id = sorted({*own, model.tokenizer.eos_token_id, encoder.end_of_turn()} - {None})


def show_samples(job: Job, split: Split, encoder: Encoder, model: Model, teacher: Teacher | None = None) -> None:
    """The first examples of the split, as the model answers them, and as its teacher does."""
    answer = _classify if model.network.family == "classifier" else _write
    new_tokens = _DEBUG_NEW_TOKENS if job.config.debug else _NEW_TOKENS
    try:
        usable = (example for example in split if encoder.encode([example])[0].target_count)
        for example in itertools.islice(usable, job.config.train.samples):
            ids, prompt, expected = _question(example, encoder)
            answers = {"answer": answer(model.network, model, ids, new_tokens)}
            if teacher:
                read = teacher.view(_as_encoded(ids)).inputs.tolist()
                answers["teacher_answer"] = answer(teacher.network, model, read, new_tokens)
            if answers["answer"] is not None:
                shown = f"{prompt[-100:]!r} -> {answers['answer']!r}"
                job.event("sample", shown, prompt=prompt, expected=expected, **answers)
    except Exception as error:  # a trained model is not to be lost over its illustrations
        job.warn(f"No sample answers could be generated: {error!r}")


def _question(example: Example, encoder: Encoder) -> tuple[list[int], str, str]:
    if encoder.family == "classifier":
        return encoder.encode([example])[0].inputs.tolist(), example.text or "", example.label or ""
    return encoder.encode_prompt(example)


def _as_encoded(ids: list[int]) -> Encoded:
    return Encoded(np.array(ids, np.int32), np.zeros(len(ids), np.int32))


@torch.no_grad()
def _classify(network: Network, student: Model, ids: list[int], _new_tokens: int) -> str | None:
    inputs = torch.tensor([ids], device=network.device)
    with network.unpacked(), network.autocast():
        logits = network.model.eval()(input_ids=inputs, attention_mask=torch.ones_like(inputs)).logits
    return (student.labels or [])[int(logits.argmax())]


@torch.no_grad()
def _write(network: Network, student: Model, ids: list[int], new_tokens: int) -> str | None:
    """None if the prompt leaves no room. The student's tokenizer and end of turn serve its teacher too."""
    positions = getattr(network.model.config.get_text_config(), "max_position_embeddings", None)
    if network.family == "causal" and positions and (new_tokens := min(new_tokens, positions - len(ids))) < 1:
        return None
    inputs = torch.tensor([ids], device=network.device)
    with network.unpacked(), network.autocast():
        output = network.model.eval().generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=new_tokens,
            eos_token_id=student.network.model.generation_config.eos_token_id,
            do_sample=False,
            num_beams=1,
            use_cache=True,
        )[0]
    written = (output[len(ids) :] if network.family == "causal" else output).tolist()
    return str(student.tokenizer.decode(written, skip_special_tokens=True))
