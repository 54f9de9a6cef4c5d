"""The CUDA target: programs at width 1, compiled to PTX by LLVM and launched through NVIDIA's driver."""
