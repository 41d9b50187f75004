"""A small typed language over LLVM IR, and its compiler and cache. Nothing here knows pooling."""
