#!/bin/sh
# Compiles the host's loops for 64-bit Arm, where there is a cross compiler, or else reports a skip.
set -eu
compiler=aarch64-linux-gnu-gcc
if ! command -v $compiler >/dev/null; then
    echo "skipped: it needs $compiler"
    exit 77
fi
cd "$(dirname "$0")/.."
for source in src/base/isa.c src/kernels/*.c src/kernels/*/*.c; do
    case $source in
    *avx*) ;;
    *) $compiler -std=c11 -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -Iinclude -Isrc -c "$source" -o /dev/null ;;
    esac
done
