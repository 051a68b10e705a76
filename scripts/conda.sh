#!/bin/sh
# conda.sh FOLDER PACKAGE...: installs those packages of conda-forge there, unless that is done.
set -eu
folder=$1
shift
[ "$(cat "$folder/installed.txt" 2>/dev/null)" = "$*" ] && exit 0
if ! command -v micromamba >/dev/null; then
    echo "Please install micromamba, which is to get these from conda-forge: $*" >&2
    exit 1
fi
echo "Installing into $folder: $*"
micromamba create -y -q -p "$(realpath -m "$folder")" -c conda-forge "$@"
echo "$*" >"$folder/installed.txt"
