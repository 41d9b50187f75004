# Sourced by each port's script.

# What the engine's and the API's tests use, apart from the frameworks.
mapfile -t PACKAGES < <("${PYTHON:-python3}" tools/requirements.py test)
PACKAGES+=(astropy scikit-image)

# install_wheels FOLDER PIP-ARGUMENTS...  fills the folder anew whenever the arguments change.
install_wheels() {
    local folder=$1
    shift
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$*" ]; then
        rm -rf "$folder"
        "${PYTHON:-python3}" -m pip install --quiet --no-compile --target "$folder" \
            --python-version 3.11 --only-binary :all: "$@"
        echo "$*" >"$folder/installed"
    fi
}
