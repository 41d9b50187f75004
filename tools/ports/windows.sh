#!/usr/bin/env bash
# A Windows Python under Wine, from the repository's root:  windows.sh PYTHON-ARGUMENTS...
# Needs Debian 12's wine and wine64, and micromamba.
set -euo pipefail
source tools/ports/packages.sh
root=$(realpath -m "${PORTS:-build/ports}/windows")
export WINEPREFIX=$root/wine WINEDEBUG=${WINEDEBUG:--all}
export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=d;ucrtbase=n,b'
if [ ! -e "$root/ready" ]; then
    mkdir -p "$root"
    micromamba create -qy -p "$root/python" --platform win-64 -c conda-forge python=3.11
    wine wineboot --init
    touch "$root/ready"
fi
# pip reads markers as the host's, and so would leave out colorama, which pytest needs on Windows.
install_packages "$root/site" --platform win_amd64 colorama astropy scikit-image
export PYTHONPATH="Z:$PWD/src;Z:$PWD/tests;Z:$root/site" WINEPATH="Z:$root/python/Library/bin"
export PYTHONPYCACHEPREFIX=Z:$root/pyc
# Under Wine, Python cannot start if its output is a file, so it gets a pipe.
wine "$root/python/python.exe" "$@" </dev/null 2>&1 | cat
