"""The estimate against the loop's tensors, and its inputs against transformers and the real encoder."""

import pytest
import transformers

import tiny
from benchmarks.memory import CASES, MODELS, traced_row
from retorta_ml.data.examples import Example
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.memory.lengths import estimate_lengths
from retorta_ml.memory.shapes import shape_of
from retorta_ml.models.locate import ModelFiles


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_the_estimate_is_near_the_traced_peak(model, case):
    estimated, traced = traced_row(model, case, layers=3)
    assert estimated == pytest.approx(traced, rel=0.05)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "capped", "scaled", "windowed", "t5", "bart", "bert-teacher"])
def test_parameters_are_counted_from_the_saved_config(kind, tmp_path):
    model = tiny.make_model(kind)
    model.config.save_pretrained(tmp_path)
    shape = shape_of(ModelFiles(kind, tmp_path, None), None)
    matrices = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 2)
    assert shape.parameters == pytest.approx(matrices, rel=0.04)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_lengths_are_near_the_encoders(kind, models):
    files, examples = ModelFiles(kind, models[kind], None), [Example(**row) for row in tiny.sample_rows()]
    encoded = Encoder(transformers.AutoTokenizer.from_pretrained(files.folder), files.family, 512).encode(examples)
    sizes = [example.size(files.family) for example in encoded]
    lengths = estimate_lengths(examples, files, 512, is_whole=True)
    allowance = 24 * files.has_chat_template  # for a system prompt, which this template lacks
    expected = max(sizes) + allowance, sum(sizes) / len(sizes) + allowance
    assert (lengths.longest, lengths.mean) == pytest.approx(expected, rel=0.1)
    targets = sum(example.target_count for example in encoded) / len(encoded)
    assert lengths.target_share * lengths.mean == pytest.approx(targets, rel=0.15)
    assert estimate_lengths(examples, files, 512, is_whole=False).longest >= 512
