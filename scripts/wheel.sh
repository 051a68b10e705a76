#!/bin/sh
# wheel.sh PYTHON FOLDER: builds a wheel that holds jansson too. PYTHON needs wheel-requirements.txt.
set -eu
python=$1 folder=$2
plain=$(mktemp -d)
trap 'rm -rf "$plain"' EXIT
"$python" -m pip wheel -q --disable-pip-version-check --wheel-dir "$plain" "$(dirname "$0")/.."
PATH=$(dirname "$python"):$PATH "$python" -m auditwheel repair --wheel-dir "$folder" "$plain"/*.whl
