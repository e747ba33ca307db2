"""Compiles the vector kernels for another CPU, runs none, and prints their assembly as JSON.

numba builds them for NUMBA_CPU_FEATURES, and LLVM's backend for the triple and the CPU given takes their IR.
"""

import json
import re
import sys
from pathlib import Path

import numba
import numpy as np
from llvmlite import binding
from msgspec.structs import replace

from ringmill.actors.executor.backends.cpu import encoder_attention
from ringmill.actors.executor.backends.cpu.backend import CpuBackend
from ringmill.actors.executor.backends.cpu.quantized import activations, dots, products
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import HostRunner
from ringmill.actors.executor.parallel import team
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.gguf.blocks import Q4_K
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from ringmill.shm.table import Table


def compile_for(triple, cpu, folder):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, opt=2)
    assembly = {}

    def add_assembly(name, function):
        if function not in assembly:
            portable = re.sub(r"^target .*", "", function.inspect_llvm(), flags=re.M)
            module = binding.parse_assembly(portable)
            module.triple = triple
            module.data_layout = str(machine.target_data)
            assembly[function] = name, machine.emit_assembly(module)

    def compile_only(program, kernel, arguments, *_, **__):
        add_assembly(kernel.__name__, team._compile(kernel, numba.typeof(arguments))[0])

    team.Program.add = compile_only
    CpuBackend.begin = lambda *_: None
    plain = Model.load(folder, EngineOptions.checked({"max_num_seqs": 4}), lambda _: None).config
    for config in (plain, replace(plain, quantization="int8")):
        table = Table.private(config.slots, config.max_model_len, config.block_size)
        batch = Batch.create(config, table)
        space = Workspace.create(config, table)
        runner = HostRunner(config, batch, space, None, None, CpuBackend(config, batch, space.logits, None))
        runner.load(Checkpoint.open(Path(folder)), lambda _: None)
    if "x86" in triple:  # numba cannot build Arm's instructions here, so test_quantized_kernels.py does.
        for emitter in (products.emit_multiply, products.emit_dequantize):
            add_assembly(emitter.__name__, products.panel_kernel(emitter, Q4_K, dots.host_dots()))
    rounding = activations.RoundActivations(
        space.logits, 0, batch.slots, np.zeros(0, np.uint8), batch.size, space.logits
    )
    compile_only(None, activations.round_activations, rounding)
    scratch = encoder_attention.Scratch.create(1, 1, 1)
    attending = encoder_attention.AttendBothWays(space.logits, batch.chunks, 1, 1.0, space.logits, scratch)
    compile_only(None, encoder_attention.attend_both_ways, attending)
    return list(assembly.values())


if __name__ == "__main__":
    print(json.dumps(compile_for(*sys.argv[1:])))
