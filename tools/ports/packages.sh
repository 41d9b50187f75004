# Sourced by a port's script:  install_packages FOLDER PIP-ARGUMENTS...
# Puts another platform's wheels of poolkit's dependencies, and of the tests', into that folder.
install_packages() {
    local folder=$1 wanted
    shift
    mapfile -t wanted < <("${PYTHON:-python3}" tools/requirements.py test)
    wanted+=("$@")
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "${wanted[*]}" ]; then
        rm -rf "$folder"
        "${PYTHON:-python3}" -m pip install --quiet --no-compile --target "$folder" \
            --python-version 3.11 --only-binary :all: "${wanted[@]}"
        echo "${wanted[*]}" >"$folder/installed"
    fi
}
