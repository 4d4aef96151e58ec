"""Imported by the process that ranks are forked from: what each of them would else do at its start."""

import gc
import importlib
import pkgutil

import retorta_ml
from startup.warm_workers import preload

preload()
for module in pkgutil.walk_packages(retorta_ml.__path__, "retorta_ml."):
    importlib.import_module(module.name)
gc.freeze()
