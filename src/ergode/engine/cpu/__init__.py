"""The CPU target: programs become LLVM vector code. All LLVM-level code is in this package."""
