#!/bin/sh
# Copies a Python 3.10 into a folder, and gives the copy the packaging tools of JetPack 6, which is Ubuntu 22.04.
#   sh jetpack_python.sh PREFIX FOLDER
set -eu
prefix=$1
copy=$2
library=$copy/lib/python3.10

rm -rf "$copy"
mkdir -p "$copy/bin"
cp "$prefix/bin/python3.10" "$copy/bin/python3"
tar -C "$prefix" --exclude site-packages --exclude test --exclude '*.a' --exclude _bundled -c lib | tar -C "$copy" -x
pip="$prefix/bin/python3.10 -m pip --quiet --disable-pip-version-check"

# These are the system's packages, which a virtual environment with --system-site-packages sees.
$pip install --no-compile --target "$library/site-packages" pip==22.0.2 setuptools==59.6.0 packaging==21.3
# A new virtual environment starts with these.
$pip download --no-deps --dest "$library/ensurepip/_bundled" pip==22.0.2 setuptools==59.6.0
touch "$library/ensurepip/_bundled/__init__.py"
sed -i -e 's/^_PIP_VERSION = .*/_PIP_VERSION = "22.0.2"/' -e 's/^_SETUPTOOLS_VERSION = .*/_SETUPTOOLS_VERSION = "59.6.0"/' \
    "$library/ensurepip/__init__.py"
