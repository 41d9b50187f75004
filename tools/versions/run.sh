#!/usr/bin/env bash
# Tests the lowest and the newest of each dependency, from the repository's root.
set -euo pipefail
python=${PYTHON:-python3}
root=$(realpath -m "${VERSIONS:-build/versions}")
mkdir -p "$root"
"$python" tools/requirements.py --lowest >"$root/lowest.txt"
unset PYTHONPATH
export POOLKIT_TEST_CASES=${POOLKIT_TEST_CASES:-4}

EVERY_EXTRA_BUT_TORCH=cudnn,jax,onnx,dask,demo,test

enter() {
    test -x "$root/$name/bin/pip" || "$1" -m venv "$root/$name"
    PATH=$root/$name/bin:$PATH
}

pip_install() {
    pip install --quiet --no-compile "$@"
}

report() {
    local ours
    ours=$(cut -d= -f1 "$root/lowest.txt" | tr - . | paste -sd'|')
    echo "$(python --version): $(pip list --format freeze | grep -iE "^($ours|numba)==" | xargs)"
}

run_tests() {
    report
    python -m pytest -n 2 --dist worksteal -m "not gpu" -p no:cacheprovider "$@"
}

test_without_torch() {
    run_tests tests/engine tests/api tests/fronts tests/test_demo.py \
        tests/cudnn/test_{api,nvidia_binding}.py tests/robustness/test_dependencies.py
}

# PyTorch's own operator suite takes too long here, and `make test` runs it.
test_torch() {
    run_tests tests/torch_front --ignore tests/torch_front/test_opinfo.py \
        tests/api/test_{tensors,lookalikes,reference}.py tests/robustness/test_storage.py
}

check_lowest() {
    enter "$python"
    pip_install --constraint "$root/lowest.txt" --editable ".[$EVERY_EXTRA_BUT_TORCH]" \
        astropy distributed onnxruntime xarray zarr
    test_without_torch
}

check_newest() {
    enter "${NEWEST_PYTHON:-$python}"
    pip_install --upgrade --upgrade-strategy eager --editable ".[$EVERY_EXTRA_BUT_TORCH]" \
        astropy distributed onnxruntime xarray zarr
    test_without_torch
}

# PyTorch pins its own CUDA packages, so only it and the required dependencies are held down.
check_lowest-torch() {
    enter "$python"
    pip_install --constraint <(grep -v ^cuda- "$root/lowest.txt") \
        --editable ".[torch,test]" expecttest
    test_torch
}

check_newest-torch() {
    enter "$python"
    pip_install --editable ".[test]" "torch==${NEWEST_TORCH:-2.14.1}" expecttest
    test_torch
}

# A Numba works with one series of llvmlite. pip finds the one that goes with our lowest.
check_numba() {
    enter "$python"
    pip_install --only-binary :all: numba "$(grep ^llvmlite "$root/lowest.txt")"
    local before
    before=$(pip freeze --exclude-editable | grep ^llvmlite)
    pip_install --editable .
    report
    diff <(echo "$before") <(pip freeze --exclude-editable | grep ^llvmlite)
    pip check
    python tools/versions/beside_numba.py numba
    python tools/versions/beside_numba.py poolkit
}

failed=()
for name in ${VERSION_NAMES:-lowest newest lowest-torch newest-torch numba}; do
    echo "== $name"
    # Under `||`, bash would carry on past a check's failed step.
    set +e
    (set -e; "check_$name")
    [ $? = 0 ] || failed+=("$name")
done
[ ${#failed[@]} = 0 ] || { echo "Failed: ${failed[*]}" >&2; exit 1; }
