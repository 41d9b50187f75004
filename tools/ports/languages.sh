#!/usr/bin/env bash
# Runs the Go and C# examples on the C library, from the repository's root.
# It needs go, pkg-config, mcs and mono, and a PYTHON that has poolkit's dependencies.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

PYTHONPATH=src "${PYTHON:-python3}" -m poolkit build-library "$work" >/dev/null
export POOLKIT_DEVICE=cpu
expected=$'y = 5 8\ndx = 0 10 0 0 0 0 20 0'

CGO_ENABLED=1 CC=${CC:-cc} PKG_CONFIG_PATH=$work/lib/pkgconfig go build -o "$work/go" examples/library/pool.go
"$work/go" | diff - <(echo "$expected")
echo "The Go example is right."

mcs -out:"$work/Pool.exe" examples/library/Pool.cs
LD_LIBRARY_PATH=$work/lib mono "$work/Pool.exe" | diff - <(echo "$expected")
echo "The C# example is right."
