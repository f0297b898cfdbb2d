"""Compiles the kernels into one object file. `library.py` runs this module as a process, with the file's path.

Numba turns each function into LLVM's code without optimizing it. All are then optimized together, so that a loop is
unrolled only after its function has been inlined with constant arguments.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from omni_backend.ops.native.arguments import RUN_PROGRAM, symbol_of
from omni_backend.ops.native.kernels import (
    attention,
    dense_attention,
    elementwise,
    experts,
    fourier_conv,
    gates,
    lora,
    matmul,
    recurrent,
    rope,
    sample,
    streaming_conv,
)
from omni_backend.ops.native.kernels.language import OPTIONS, TARGET, jit, numba_type
from omni_backend.ops.native.kernels.team import Worker, run_program

KERNELS = (
    elementwise.add,
    elementwise.add_rms_norm,
    elementwise.add_modulate,
    elementwise.gated_activation,
    elementwise.gelu,
    rope.rope_store,
    matmul.linear,
    lora.add_lora,
    attention.attention,
    dense_attention.dense_attention,
    recurrent.causal_conv,
    recurrent.gated_delta_rule,
    streaming_conv.streaming_conv,
    fourier_conv.fourier_conv,
    gates.gated_rms_norm,
    gates.sigmoid_gate,
    experts.experts,
    sample.sample,
)
WORDS = types.CPointer(types.int64)

# Numba's code for reporting an exception starts by taking the GIL. The kernels raise none, so this definition lets LLVM
# drop all that code, and with it every reference to Numba and to Python.
NO_EXCEPTIONS = """
declare void @llvm.trap()
define void @numba_gil_ensure(ptr %state) {
  call void @llvm.trap()
  unreachable
}
"""
RUNTIME_PREFIXES = ("numba", "NRT", "Py")


def _read_value(context: Any, builder: Any, kind: Any, words: Any, index: int) -> tuple[Any, int]:
    """Emits the code that reads a value from an instruction. Returns it, and the index of the word after it."""
    if isinstance(kind, types.BaseTuple):
        fields = []
        for field_kind in kind:
            field, index = _read_value(context, builder, field_kind, words, index)
            fields.append(field)
        return context.make_tuple(builder, kind, fields), index
    word = builder.load(builder.gep(words, [ir.IntType(64)(index)]))
    if isinstance(kind, types.CPointer):
        word = builder.inttoptr(word, context.get_value_type(kind))
    elif isinstance(kind, types.Float):
        word = builder.fptrunc(builder.bitcast(word, ir.DoubleType()), ir.FloatType())
    return word, index + 1


def _entry_point(kernel: Callable[..., None], arguments: type) -> Any:
    """Compiles a kernel as a C function that reads its arguments from an instruction."""
    compiled = jit(kernel)
    kind = numba_type(arguments)

    @intrinsic
    def read_arguments(_: Any, words: Any) -> Any:
        return kind(words), lambda context, builder, signature, args: _read_value(context, builder, kind, args[0], 0)[0]

    def enter(program: Any, state: Any, words: Any) -> None:
        compiled(Worker(program, state), read_arguments(words))

    return numba.cfunc(types.void(WORDS, WORDS, WORDS), **OPTIONS)(enter)


def build_module() -> Any:
    """Returns LLVM's module of all kernels, in which only the entry points are visible."""
    entry_points = {RUN_PROGRAM: numba.cfunc(types.void(WORDS), **OPTIONS)(run_program)}
    for kernel in KERNELS:
        arguments = get_type_hints(kernel)["args"]
        entry_points[symbol_of(arguments)] = _entry_point(kernel, arguments)
    module = llvm.parse_assembly(NO_EXCEPTIONS)
    for symbol, function in entry_points.items():
        own = llvm.parse_assembly(function.inspect_llvm())
        own.get_function(function.native_name).name = symbol
        module.link_in(own)
    for value in [*module.functions, *module.global_variables]:
        if not value.is_declaration and value.name not in entry_points:
            value.linkage = llvm.Linkage.internal
    return module


def optimize(module: Any, machine: Any) -> None:
    # LLVM would turn loops that copy a few vectors into calls of memcpy, which take longer than the loops.
    llvm.set_option("omni", "--disable-loop-idiom-all")
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)


def main(path: Path) -> None:
    machine = TARGET.machine()
    module = build_module()
    optimize(module, machine)
    unresolved = [function.name for function in module.functions if function.name.startswith(RUNTIME_PREFIXES)]
    if unresolved:  # they would be loaded without an error, and crash later
        raise RuntimeError(f"the kernels need Numba's runtime, for {', '.join(unresolved)}")
    path.write_bytes(machine.emit_object(module))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
