"""Imported by the process that ranks are forked from: what each of them would else do at its start."""

import gc
import importlib
import pkgutil

import retorta_ml
from launcher.node.libraries import set_library_defaults

gc.disable()
set_library_defaults()
library = [module.name for module in pkgutil.walk_packages(retorta_ml.__path__, "retorta_ml.")]
for name in ["peft", "bitsandbytes", "torch.distributed.fsdp", *library]:
    importlib.import_module(name)
for name in ("gpt2", "llama", "t5", "bert"):
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
# Its first call compiles a thousand patterns.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("gpt2")
gc.freeze()  # or each collection would copy all of it
gc.enable()
