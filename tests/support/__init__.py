"""What the tests share: random problems, guarded memory, and the GPU's host emulator."""
