"""Imports all that a forked rank may need."""

import gc
from importlib import import_module

from omni_backend.models import registry

gc.disable()
import_module("tests.support.forked_ranks")
import_module("torchao.quantization")
for name in registry.FAMILIES:
    family = import_module(f"omni_backend.models.{name}").FAMILY
    if family.loads_dummy:
        for module in family.runners.values():
            import_module(module)
gc.freeze()  # so that a rank's collector copies none of these pages
