"""Compile an LLVM module to PTX, which needs no GPU. The driver finishes the job for the GPU at hand."""

from pathlib import Path

from llvmlite import binding

from ergode.engine.cpu.machine import compiling

_TRIPLE = "nvptx64-nvidia-cuda"
# PTX runs on every later architecture too, and kernels use nothing newer.
_OLDEST_ARCHITECTURE = "sm_70"


def _device_library() -> binding.ModuleRef:
    """NVIDIA's versions of the few C functions that vector math relies on."""
    from cuda import pathfinder

    try:
        return binding.parse_bitcode(Path(pathfinder.find_bitcode_lib("device")).read_bytes())
    except pathfinder.BitcodeLibNotFoundError:
        raise ValueError(
            "This formula needs NVIDIA's math library, libdevice. Install it: pip install 'ergode[cuda]'."
        ) from None


def ptx(text: str) -> str:
    with compiling:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        machine = binding.Target.from_triple(_TRIPLE).create_target_machine(_OLDEST_ARCHITECTURE, opt=3)
        # The layout must be known while parsing, or 64-bit integers are taken as misaligned and split in two.
        layout = str(machine.target_data)
        module = binding.parse_assembly(
            f'target datalayout = "{layout}"\ntarget triple = "{_TRIPLE}"\n{text}'
        )
        if "@__nv_" in text:
            library = _device_library()
            library.triple, library.data_layout = _TRIPLE, layout
            module.link_in(library)
            for function in module.functions:
                if not function.is_declaration and function.name != "run":
                    function.linkage = "internal"  # So that the unused ones are dropped.
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = binding.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return machine.emit_assembly(module)
