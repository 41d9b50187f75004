"""Held while the code generator is imported or runs.

LLVM is not re-entrant, and a forked child must not inherit a compile or an import half done.
"""

import os
import threading

GENERATING = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=GENERATING.acquire,
        after_in_parent=GENERATING.release,
        after_in_child=GENERATING._at_fork_reinit,  # type: ignore[attr-defined]
    )
