#!/bin/sh
# venv.sh FOLDER REQUIREMENTS: makes a Python environment that has those, unless it is up to date.
# It sees the system's packages too, so a PyTorch that is there already is not downloaded again.
set -eu
folder=$1 requirements=$2
cmp -s "$requirements" "$folder/installed.txt" && exit 0
echo "Installing into $folder:" $(grep -v '^#' "$requirements")
"${PYTHON:-python3}" -m venv --system-site-packages "$folder"
"$folder/bin/python" -m pip install -q --disable-pip-version-check --no-compile -r "$requirements"
cp "$requirements" "$folder/installed.txt"
