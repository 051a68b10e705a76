#!/usr/bin/env bash
# Builds the library inside another project, and then installs that static build and uses it.
# With FERRY_LONG_TESTS=1, that includes the MPI library.
. "$(dirname "$0")/consumer/common.sh"
inside=(-DSOURCE="$source" -DFERRY_CUDA=OFF)

# planned_files FOLDER: the programs and libraries that a build there would make.
planned_files() {
    ninja -C "$1" -n | sed -n 's/.*Linking .*[ /]//p' | sort | xargs
}

# By default only the library is added, and nothing is installed or changed.
cmake -S "$source/tests/consumer" -B shared -G Ninja "${inside[@]}" -DMETHOD=add_subdirectory \
    -DLANGUAGES=C -DBUILD_SHARED_LIBS=ON >/dev/null
planned_files shared | grep -E '^from_c libtensorferry[.]so[.0-9]+$'
ninja -C shared -t commands | grep -- ' -O2 .*/plan/planner[.]c$' >/dev/null
grep -x 'CMAKE_BUILD_TYPE:STRING=' shared/CMakeCache.txt
cmake --install shared --prefix nothing >/dev/null
test ! -e nothing

# The launcher turns off optimising and inlining, which would take most of the test's time.
printf '#!/bin/sh\nexec "$@" -O0 -Dalways_inline=\n' >unoptimised
chmod +x unoptimised
cmake -S "$source/tests/consumer" -B static -G Ninja "${inside[@]}" -DMETHOD=FetchContent \
    -DLANGUAGES=CXX -DCMAKE_C_COMPILER_LAUNCHER="$folder/unoptimised" >/dev/null
[ "$(planned_files static)" = 'from_cpp libplugin.so libtensorferry.a plugin_host' ]
if grep BUILD_SHARED_LIBS static/CMakeCache.txt; then exit 1; fi

build_consumer static -DFERRY_MPI="${FERRY_LONG_TESTS:-OFF}" -DFERRY_INSTALL=ON
use_plugin static
if [ -e static/with_mpi ]; then static/with_mpi; fi
cmake --install static --prefix prefix >/dev/null
use_prefix "$folder/prefix"
save_and_load static .
if readelf -d static/from_cpp only_cpp/from_cpp from_c | grep 'NEEDED.*tensorferry'; then exit 1; fi

# The archive defines no name that could clash with one of the program's.
if nm -g --defined-only -j "$(find prefix -name libtensorferry.a)" | grep -vE '^(ferry_.*|.*:|)$'; then
    exit 1
fi
