#!/bin/sh
# wheel.sh PYTHON FOLDER: builds a wheel that holds jansson and libzip too. PYTHON needs
# wheel-requirements.txt.
set -eu
python=$1 folder=$2
plain=$(mktemp -d)
trap 'rm -rf "$plain"' EXIT
"$python" -m pip wheel -q --disable-pip-version-check --wheel-dir "$plain" "$(dirname "$0")/.."
# libzip links OpenSSL. A copy of that would be mixed with the one that the system's libcurl loads.
PATH=$(dirname "$python"):$PATH "$python" -m auditwheel repair --exclude libcrypto.so.3 \
    --wheel-dir "$folder" "$plain"/*.whl
