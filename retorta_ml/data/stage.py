"""The data's two stages in a job: reading it through, and tokenising it."""

import dataclasses

from launcher.api import Job, JobError
from retorta_ml.data.encoding import Encoder
from retorta_ml.data.reading import open_readers
from retorta_ml.data.splits import Splits, survey
from retorta_ml.data.token_cache import Counts, Tokens, tokenize


def read_data(job: Job) -> Splits:
    splits = survey(job.config, sample_size=job.config.refit.corpus_cap)
    before = job.recall("data") or splits.hashes
    if changed := [key for key, digest in splits.hashes.items() if before[key] != digest]:
        raise JobError(
            f"The content of {changed[0]} changed after this run began: put the old file back to continue, "
            "or repeat the command to start a new run on the new one."
        )
    if not job.recall("data"):
        for name, reader in open_readers(job.config.data).items():
            if (now := reader.fingerprint(quick=True)) != job.inputs[f"data.{name}"]:
                job.repin(f"data.{name}", now)
                splits.warnings.append(f"data.{name} changed while the job was queued; its new content is used.")
    job.remember("data", splits.hashes)
    job.event("data", "; ".join(splits.notes), hashes=splits.hashes)
    for warning in splits.warnings:
        job.warn(warning)
    return splits


def tokenize_data(job: Job, splits: Splits, encoder: Encoder) -> dict[str, Tokens]:
    tokenized = {}
    for split in splits:
        tokens = tokenized[split.name] = tokenize(split, encoder, job.cache_dir)
        described = f"{split.name}: {describe_counts(tokens.counts, encoder.max_length)}"
        job.event("tokens", described, split=split.name, **dataclasses.asdict(tokens.counts))
        if not len(tokens):
            raise JobError(
                f"No {split.name} example has any of its answer within data.max_length={encoder.max_length} "
                "tokens: raise it, or shorten the prompts."
            )
    return tokenized


def describe_counts(counts: Counts, max_length: int) -> str:
    return (
        f"{counts.examples:,} examples, {counts.input_tokens:,} tokens read, {counts.target_tokens:,} predicted; "
        f"at max_length={max_length}, {counts.truncated:,} truncated and {counts.dropped:,} dropped"
    )
