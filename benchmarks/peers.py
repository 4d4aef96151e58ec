"""TRL's and transformers' trainers, on the tokens that Retorta trains on and in its order.

Their options:
    packed    no padding, with FlashAttention: what `padding_free` and the flash-attn package give
    liger     Liger's kernels in the layers, a teacher's too
    compile   `torch_compile`
    once      DPOTrainer computes the reference's log-probabilities before training, and keeps no second model
    fused     DistillationTrainer, whose loss is fused, in place of GKDTrainer
"""

import json
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from torch.nn.utils.rnn import pad_sequence

from benchmarks.contenders import LEARNING_RATE, Turns, Work


class OnGivenPairs(trl.DPOTrainer):
    """Its rows already have `prompt_ids`, `chosen_ids` and `rejected_ids`."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


def run_peer(work: Work, turns: Turns, settings: list[str]) -> None:
    micro_batch, on_gpu = int(settings[0]), work.device == "cuda"
    rows = json.loads(Path(work.folder, "tokens.json").read_text())
    config = transformers.AutoConfig.from_pretrained(work.model)
    config.update({key: 0.0 for key, value in vars(config).items() if "drop" in key and type(value) is float})
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    torch.set_num_threads(work.threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as Retorta does: it would plan anew for each padded length

    class InTurns(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.wait()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            turns.answer(float(logs["loss"]))
            turns.wait()

    def load(kind: Any, name: str, *, is_frozen: bool, **more: Any) -> Any:
        dtype = torch.bfloat16 if is_frozen and on_gpu else torch.float32
        return kind.from_pretrained(name, dtype=dtype, device_map={"": work.device}, use_kernels=False, **more)

    options = dict(
        output_dir=work.folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.batch_size // micro_batch,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        activation_checkpointing=False,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        use_liger_kernel="liger" in settings,
        torch_compile="compile" in settings,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    given = dict(train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer, callbacks=[InTurns()])
    if config.is_encoder_decoder:
        model = load(transformers.AutoModelForSeq2SeqLM, work.model, is_frozen=False, config=config)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
        arguments = transformers.Seq2SeqTrainingArguments(**options)
        transformers.Seq2SeqTrainer(model, arguments, data_collator=collator, **given).train()
        return
    model = load(transformers.AutoModelForCausalLM, work.model, is_frozen=bool(work.lora_rank), config=config)
    if work.has_pairs:
        reference = None if "once" in settings else load(transformers.AutoModelForCausalLM, work.model, is_frozen=True)
        OnGivenPairs._precompute_ref_logps = turns.preparing(OnGivenPairs._precompute_ref_logps)
        OnGivenPairs(
            model, reference, trl.DPOConfig(precompute_ref_log_probs=not reference, **options), **given
        ).train()
        return
    if work.teacher:
        teacher = load(transformers.AutoModelForCausalLM, work.teacher, is_frozen=True)
        if "liger" in settings:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(teacher, fused_linear_cross_entropy=False)
            options["liger_kernel_config"] = {"fused_linear_cross_entropy": False}
        given["train_dataset"] = datasets.Dataset.from_list([row | {"prompt": ""} for row in rows])  # wanted, unread
        (_train_fused if "fused" in settings else _train_gkd)(model, teacher, options, given)
        return
    if "packed" in settings:
        transformers.AttentionInterface.register("whole_row", _attend_over_whole_row)
        model.config._attn_implementation, options["padding_free"], options["max_length"] = "whole_row", True, None
    if work.lora_rank:
        given["peft_config"] = peft.LoraConfig(
            task_type="CAUSAL_LM", r=work.lora_rank, lora_alpha=2 * work.lora_rank, target_modules="all-linear"
        )
    trl.SFTTrainer(model, trl.SFTConfig(completion_only_loss=True, **options), **given).train()


def _attend_over_whole_row(module: Any, *tensors: Any, scaling: float, **given: Any) -> tuple[torch.Tensor, None]:
    """torch's copy of the flash-attn kernel, which needs no network and no compiler to install."""
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(torch.bfloat16) for tensor in tensors[:3])
    spans = [given[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    flash = torch.ops.aten._flash_attention_forward
    return flash(query, key, value, *spans, 0.0, True, False, scale=scaling)[0][None], None


def _train_gkd(model: Any, teacher: Any, options: dict[str, Any], given: dict[str, Any]) -> None:
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    GKDTrainer(model, teacher, GKDConfig(lmbda=0, beta=0, temperature=1, **options), **given).train()


def _train_fused(model: Any, teacher: Any, options: dict[str, Any], given: dict[str, Any]) -> None:
    class OnGivenAnswers(trl.DistillationTrainer):
        """It trains only on answers that it generates. Here it gets the data's, at no cost."""

        def _generate_and_score_completions(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
            starts = [row["completion_mask"].index(1) for row in rows]
            prompts = [torch.tensor(row["input_ids"][:start]) for row, start in zip(rows, starts, strict=True)]
            answers = [torch.tensor(row["input_ids"][start:]) for row, start in zip(rows, starts, strict=True)]
            batch = {}
            for name, parts, side in (("prompt", prompts, "left"), ("completion", answers, "right")):
                batch[f"{name}_ids"] = pad_sequence(parts, True, 0, side)
                batch[f"{name}_mask"] = pad_sequence(list(map(torch.ones_like, parts)), True, 0, side)
            batch["num_items_in_batch"] = torch.tensor(sum(map(len, answers)))
            return {name: tensor.to(model.device) for name, tensor in batch.items()}

    arguments = trl.DistillationConfig(beta=0, temperature=1, shuffle_dataset=False, **options)
    OnGivenAnswers(model, teacher, arguments, **given).train()
