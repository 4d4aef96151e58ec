"""A model with code of its own, which runs out of memory or goes wrong as its config says."""

import json
import shutil

_CODE = """
import torch
from transformers import GPT2LMHeadModel


class FaultyModel(GPT2LMHeadModel):
    passes = 0

    def forward(self, input_ids=None, **options):
        fault = self.config.fault
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if rank != fault.get("rank", rank):
            return super().forward(input_ids=input_ids, **options)
        tokens = input_ids.numel()
        if tokens > fault.get("holds_in_evaluation", tokens) and not self.training:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        embedded = self.transformer.wte(input_ids)
        if embedded.requires_grad and self.training:

            def spoil(gradient):  # last in the backward pass, so most gradients have been added to
                self.passes += 1
                is_spared = self.passes < fault.get("from_pass", 0)
                is_spared |= fault.get("recomputing_helps", False) and self.is_activation_checkpointing
                if tokens > fault.get("holds", tokens) and not is_spared:
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                first, last = fault.get("spoiled_passes", (0, 0))
                return gradient * torch.nan if first <= self.passes <= last else gradient

            embedded.register_hook(spoil)
        options.pop("inputs_embeds", None)
        return super().forward(inputs_embeds=embedded, **options)
"""


def faulty_gpt2(models, folder, **fault):
    """The words of a fine-tuning job on the tiny GPT-2 with this fault, on every rank unless it names one."""
    shutil.copytree(models["gpt2"], folder)
    (folder / "faulty.py").write_text(_CODE)
    config = json.loads((folder / "config.json").read_text())
    config |= {"fault": fault, "auto_map": {"AutoModelForCausalLM": "faulty.FaultyModel"}}
    (folder / "config.json").write_text(json.dumps(config))
    return "job=finetune", f"job.model={folder}", "job.trust_remote_code=true"
