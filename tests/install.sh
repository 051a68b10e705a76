#!/usr/bin/env bash
# install.sh BUILD: installs into a scratch prefix, moves that, and builds programs against it.
build=$(realpath "$1")
. "$(dirname "$0")/consumer/common.sh"
cmake --install "$build" --prefix first >/dev/null
prefix=$folder/prefix
mv first "$prefix"
"$prefix/bin/tensorferry" info | grep cpu
use_prefix "$prefix"

build_consumer only_c -DCMAKE_PREFIX_PATH="$prefix" -DLANGUAGES=C
c++ -std=c++11 "${strict[@]}" "$source/examples/transpose.cpp" "${flags[@]}" -o from_cpp
save_and_load . only_c
if command -v nvcc >/dev/null; then
    nvcc "$source/examples/load_checkpoint.c" "${flags[@]}" -o from_c
    save_and_load . .
fi

# Each header stands alone, in both languages.
cc -std=c11 "${strict[@]}" -I"$prefix/include" -fsyntax-only -x c "$prefix"/include/tensorferry/*.h
c++ "${strict[@]}" -I"$prefix/include" -fsyntax-only -x c++ "$prefix"/include/tensorferry/*.h

# The core needs neither CUDA nor MPI to load.
if readelf -d "$prefix/bin/tensorferry" $(find "$prefix" -name libtensorferry.so) |
    grep -iE 'NEEDED.*(cuda|mpi)'; then exit 1; fi

if pkg-config --exists tensorferry_mpi; then
    test -x only_c/with_mpi
    # C++ must refuse a communicator by value.
    create_with() {
        printf '%s\n' '#include <tensorferry/reduce.h>' '#include <mpi.h>' \
            "int f(MPI_Comm c) { return ferry_reducer_create($1, 0, 0, 0, NULL, 0, 0); }" |
            mpicc -std=c++11 -DOMPI_SKIP_MPICXX -I"$prefix/include" -fsyntax-only -x c++ -
    }
    create_with '&c'
    create_with NULL
    if create_with c 2>/dev/null; then exit 1; fi
fi
