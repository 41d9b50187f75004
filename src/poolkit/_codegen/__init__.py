"""Everything that turns a stencil into LLVM IR, for any device."""
