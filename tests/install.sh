#!/usr/bin/env bash
# install.sh BUILD: installs into a scratch prefix, moves that, and builds programs against it.
set -euo pipefail
source=$(realpath "$(dirname "$0")/..")
build=$(realpath "$1")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
cmake --install "$build" --prefix first >/dev/null
prefix=$folder/prefix
mv first "$prefix"
"$prefix/bin/tensorferry" info | grep cpu
cp "$source"/tests/consumer/* "$source"/examples/{load_checkpoint.c,train_digits.c,transpose.cpp} .

# use FOLDER: the C++ program saves 1 4 2 5 3 6 as bfloat16, and the C program loads that.
use() {
    "$1/from_cpp" saved.safetensors
    [ "$(tail -c 12 saved.safetensors | od -An -tx2)" = ' 3f80 4080 4000 40a0 4040 40c0' ]
    "$1/from_c" saved.safetensors | grep transposed
    rm saved.safetensors
}

cmake -S . -B by_cmake -G Ninja -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build by_cmake -j 1
use by_cmake

library=$(find "$prefix" -name libtensorferry.so)
export PKG_CONFIG_PATH=${library%/*}/pkgconfig LD_LIBRARY_PATH=${library%/*}
read -ra flags < <(pkg-config --cflags --libs tensorferry)
strict=(-Wall -Wextra -Wpedantic -Werror)
cc -std=c11 "${strict[@]}" load_checkpoint.c "${flags[@]}" -o from_c
c++ -std=c++11 "${strict[@]}" transpose.cpp "${flags[@]}" -o from_cpp
use .

# Each header stands alone, in both languages.
cc -std=c11 "${strict[@]}" "${flags[0]}" -fsyntax-only -x c "$prefix"/include/tensorferry/*.h
c++ "${strict[@]}" "${flags[0]}" -fsyntax-only -x c++ "$prefix"/include/tensorferry/*.h

# The core needs neither CUDA nor MPI to load.
if readelf -d "$library" | grep -iE 'NEEDED.*(cuda|mpi)'; then exit 1; fi
if pkg-config --exists tensorferry_mpi; then
    test -x by_cmake/with_mpi
    read -ra flags < <(pkg-config --cflags --libs tensorferry_mpi)
    mpicc -std=c11 train_digits.c "${flags[@]}" -lm -o with_mpi
    # C++ must refuse a communicator by value.
    create_with() {
        printf '%s\n' '#include <tensorferry/reduce.h>' '#include <mpi.h>' \
            "int f(MPI_Comm c) { return ferry_reducer_create($1, 0, 0, 0, NULL, 0, 0); }" |
            mpicc -std=c++11 "${flags[@]}" -fsyntax-only -x c++ -
    }
    create_with '&c'
    create_with NULL
    if create_with c 2>/dev/null; then exit 1; fi
fi
