#!/bin/sh
# packages.sh GROUP...: installs what is missing for `build`, `wheel`, `test`, `python`, `lint`,
# `fuzz` or `arm`, and names it.
set -eu
missing=
may_sudo=true

# need PACKAGE COMMAND...: the package is missing if the command fails.
need() {
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}

for group; do
    case $group in
    build)
        need build-essential sh -c 'command -v cc && command -v c++'
        need cmake command -v cmake
        need ninja-build command -v ninja
        need pkg-config command -v pkg-config
        need libjansson-dev pkg-config --exists jansson
        need libzip-dev pkg-config --exists libzip
        need zlib1g-dev pkg-config --exists zlib
        need libexpat1-dev pkg-config --exists expat
        need libcurl4-openssl-dev pkg-config --exists libcurl
        ;;
    wheel) # pip brings CMake and Ninja, and nobody expects it to call sudo
        may_sudo=false
        need pkg-config command -v pkg-config
        need libjansson-dev pkg-config --exists jansson
        need libzip-dev pkg-config --exists libzip
        need zlib1g-dev pkg-config --exists zlib
        need libexpat1-dev pkg-config --exists expat
        need libcurl4-openssl-dev pkg-config --exists libcurl
        ;;
    python)
        need python3-venv "${PYTHON:-python3}" -c 'import ensurepip'
        need python3-dev "${PYTHON:-python3}" -c \
            'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
        ;;
    test)
        need libcmocka-dev pkg-config --exists cmocka
        need 'libopenmpi-dev openmpi-bin' sh -c 'mpicc -show && command -v mpirun'
        ;;
    fuzz)
        need clang command -v clang
        need libclang-rt-dev sh -c 'ls "$(clang -print-runtime-dir)"/libclang_rt.fuzzer*'
        ;;
    arm)
        need 'gcc-aarch64-linux-gnu libc6-dev-arm64-cross' aarch64-linux-gnu-gcc -E -include stdio.h -xc /dev/null
        need qemu-user command -v qemu-aarch64
        ;;
    lint)
        need clang-format command -v clang-format
        need clang-tidy command -v clang-tidy
        ;;
    esac
done
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null || { [ "$(id -u)" != 0 ] && ! $may_sudo; }; then
    echo "Please install what your system has for these Debian packages:$missing" >&2
    exit 1
fi
echo "Installing with apt-get:$missing"
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
# shellcheck disable=SC2086 # one word for each package
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
