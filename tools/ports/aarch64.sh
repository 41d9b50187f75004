#!/usr/bin/env bash
# An AArch64 Python under QEMU, from the repository's root:  aarch64.sh PYTHON-ARGUMENTS...
# Needs Debian 12's qemu-user. QEMU_CPU picks the processor. Registers no binfmt handler.
set -euo pipefail
source tools/ports/packages.sh
root=$(realpath -m "${PORTS:-build/ports}/aarch64")
if [ ! -e "$root/ready" ]; then
    mkdir -p "$root"/{lists,archives}/partial
    apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::Cache="$root"
        -oDir::State::lists="$root/lists" -oDir::State::status=/dev/null -oDebug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
    for deb in "$root"/archives/*.deb; do dpkg -x "$deb" "$root/system"; done
    touch "$root/ready"
fi
install_wheels "$root/site" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    "${PACKAGES[@]}"

# The host cannot start an AArch64 program, so `sys.executable` must be a script that emulates it.
install -m 755 tools/ports/emulated-python.sh "$root/python"
export QEMU_CPU=${QEMU_CPU:-neoverse-n1} PYTHONPATH=$PWD/src:$PWD/tests:$root/site
export PYTHONPYCACHEPREFIX=$root/pyc POOLKIT_TEST_SLOWDOWN=20
exec "$root/python" "$@"
