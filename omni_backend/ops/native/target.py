"""Describes the CPU that the kernels are compiled for, and the sizes that follow from its vector registers."""

import os
from dataclasses import dataclass
from typing import Any

from llvmlite import binding as llvm


@dataclass(frozen=True)
class Target:
    cpu: str  # LLVM's name for it
    features: str  # in LLVM's form, such as "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """Counts the float32 values in one vector."""
        if self.has("avx512f"):
            return 16
        return 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or self.has("neon") else 16

    @property
    def panel_outputs(self) -> int:
        """Counts the outputs in one panel of a packed matrix."""
        return 2 * self.lanes

    @property
    def tile_rows(self) -> int:
        """Counts the rows of a matrix product whose sums for one panel fit in the registers."""
        return 12 if self.registers == 32 else 6

    @property
    def has_bfloat16_dot(self) -> bool:
        return self.has("avx512bf16")

    @property
    def has_byte_dot(self) -> bool:
        """Tells whether the CPU has VNNI, which multiplies bytes, for vectors of this width."""
        return self.has("avx512vnni" if self.lanes == 16 else "avxvnni")

    def machine(self) -> Any:
        """Returns LLVM's code generator for this CPU."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        architecture = llvm.Target.from_triple(llvm.get_process_triple())
        return architecture.create_target_machine(cpu=self.cpu, features=self.features, opt=3, jit=True)


def host_target() -> Target:
    """Returns this machine's CPU, unless Numba's own variables name another."""
    features = os.environ.get("NUMBA_CPU_FEATURES")
    return Target(
        cpu=os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten() if features is None else features,
    )
