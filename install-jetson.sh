#!/bin/sh
# Installs deploykit on a Jetson, beside NVIDIA's own TensorRT and OpenCV, and checks the board. It needs no compiler.
#   sh install-jetson.sh [FOLDER [COMMAND]]
# FOLDER is the virtual environment, by default .venv. COMMAND is what deploykit runs at the end, by default doctor.
set -eu
checkout=$(cd "$(dirname "$0")" && pwd)
requirements=$checkout/requirements
venv=${1:-$checkout/.venv}

install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$requirements/board.txt" "$@"
}

# The module is not imported, since ONNX Runtime aborts in a power mode that turns cores off.
has() {
    "$venv/bin/python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"
}

if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "deploykit needs Python 3.10, which comes with JetPack 6. On JetPack 5, run the bundle's trtexec.sh." >&2
    exit 2
fi
if ! python3 -c 'import ensurepip' 2>/dev/null; then
    echo "Installing python3-venv, which Ubuntu keeps apart from Python."
    sudo apt-get update
    sudo apt-get install -y python3-venv
fi

echo "Installing deploykit into $venv."
python3 -m venv --system-site-packages "$venv"
# JetPack 6's pip would build with the system's old setuptools, and install an empty package called UNKNOWN.
install --upgrade pip
# The system's OpenCV and TensorRT work only with the major version of numpy that the system has.
numpy=$(python3 -c 'import numpy; print(f"numpy=={numpy.__version__[0]}.*")' 2>/dev/null || echo numpy)
install "$numpy" --requirement "$requirements/portable.txt" --requirement "$requirements/cuda.txt"
has onnxruntime || install "$numpy" onnxruntime
has cv2 || install "$numpy" opencv-python-headless
install --no-deps "$checkout"

echo "In each new shell, first run: . $venv/bin/activate"
"$venv/bin/deploykit" "${2:-doctor}"
