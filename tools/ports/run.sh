#!/usr/bin/env bash
# The engine's and the API's tests on each port, from the repository's root.
set -euo pipefail

# Emulation is slow, so every test runs, but each draws fewer random cases.
declare -A cases=([windows]=8 [aarch64]=2)

failed=()
for port in ${PORT_NAMES:-windows aarch64}; do
    drawn=${POOLKIT_TEST_CASES:-${cases[$port]}}
    echo "== $port, with POOLKIT_TEST_CASES=$drawn"
    POOLKIT_TEST_CASES=$drawn bash "tools/ports/$port.sh" -m pytest -n 2 --dist worksteal \
        -m "not gpu" -p no:cacheprovider -rsfE tests/engine tests/api || failed+=("$port")
done
[ ${#failed[@]} = 0 ] || { echo "Failed: ${failed[*]}" >&2; exit 1; }
