"""Which instructions may be used, and LLVM's compiler for them."""

import threading
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from sentei.codegen.machine import AVX2, AVX512, NEON, SSE, Machine

# llvmlite has one context, and its lock covers single calls, not a whole compilation.
_COMPILING = threading.RLock()


@dataclass(frozen=True)
class Processor:
    machine: Machine
    triple: str
    cpu: str
    features: str  # as LLVM spells them: "+avx2,-avx512f"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def target_machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=self.features, opt=2, jit=True)

    def optimised(self, text: str, target: llvm.TargetMachine) -> llvm.ModuleRef:
        """Kernels arrive tiled and vectorised, so they need little more than their variables put in registers."""
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = self.triple, str(target.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        with llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1)) as builder:
            passes.run(module, builder)
        return module

    def assembly(self, text: str) -> str:
        with _COMPILING:
            target = self.target_machine()
            return str(target.emit_assembly(self.optimised(text, target)))

    def load(self, text: str) -> llvm.ExecutionEngine:
        """Compile into this process. The code lives as long as the engine."""
        with _COMPILING:
            target = self.target_machine()
            engine = llvm.create_mcjit_compiler(self.optimised(text, target), target)
            engine.finalize_object()
            return engine


@cache
def this_processor() -> Processor:
    """An instruction that the processor lacks would end the process, so the choice follows its reported features."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith(("aarch64", "arm64")):
        machine = NEON
    elif features.get("avx512f") and features.get("avx512bw") and features.get("avx512vl"):
        machine = AVX512
    elif features.get("avx2") and features.get("fma"):
        machine = AVX2
    else:
        machine = SSE  # four lanes and no special instructions, which LLVM can provide anywhere
    return Processor(machine, triple, llvm.get_host_cpu_name(), features.flatten())
