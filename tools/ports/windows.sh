#!/usr/bin/env bash
# A Windows Python under Wine, from the repository's root:  windows.sh PYTHON-ARGUMENTS...
# Needs Debian 12's wine and wine64, and micromamba.
set -euo pipefail
source tools/ports/packages.sh
root=$(realpath -m "${PORTS:-build/ports}/windows")
export WINEPREFIX=$root/wine WINEDEBUG=${WINEDEBUG:--all}
# Microsoft's own runtime comes with the Python. Wine's would corrupt PyTorch's C++ exceptions.
runtime=ucrtbase,vcruntime140,vcruntime140_1,msvcp140
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=d;$runtime=n,b"
if [ ! -e "$root/ready" ]; then
    mkdir -p "$root"
    micromamba create -qy -p "$root/python" --platform win-64 -c conda-forge python=3.11
    wine wineboot --init
    touch "$root/ready"
fi

# pip reads markers as the host's. It would miss pytest's colorama, and fetch CUDA for PyTorch.
install_wheels "$root/site" --platform win_amd64 "${PACKAGES[@]}" colorama \
    filelock fsspec jinja2 networkx setuptools sympy typing-extensions
install_wheels "$root/torch" --platform win_amd64 --no-deps torch

# Wine lacks the calls with which PyTorch's OpenMP would pin its threads.
export KMP_AFFINITY=disabled WINEPATH="Z:$root/python/Library/bin"
export PYTHONPATH="Z:$PWD/src;Z:$PWD/tests;Z:$root/site;Z:$root/torch"
export PYTHONPYCACHEPREFIX=Z:$root/pyc
# Under Wine, Python cannot start if its output is a file, so it gets a pipe.
wine "$root/python/python.exe" "$@" </dev/null 2>&1 | cat
