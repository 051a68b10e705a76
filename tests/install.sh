#!/usr/bin/env bash
# install.sh BUILD: installs into a scratch prefix, and uses the result from C and C++.
set -euo pipefail
source=$(dirname "$(realpath "$0")")/..
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT
cmake --install "$1" --prefix "$prefix" >/dev/null
"$prefix/bin/tensorferry" info | grep cpu

library=$(find "$prefix" -name libtensorferry.so)
export PKG_CONFIG_PATH=${library%/*}/pkgconfig LD_LIBRARY_PATH=${library%/*}
read -ra flags < <(pkg-config --cflags --libs tensorferry)
cc -std=c11 "$source/examples/upload_batch.c" "${flags[@]}" -o "$prefix/example"
"$prefix/example" | grep 'bias: 7 8 9'

# Each header stands alone, in C++ too.
for header in "$prefix"/include/tensorferry/*.h; do
    printf '#include <%s>\nint main() { return !ferry_version(); }\n' "tensorferry/${header##*/}" |
        c++ -Wall -Wextra -Wpedantic -Werror -x c++ - "${flags[@]}" -o "$prefix/probe"
    "$prefix/probe"
done

# The library exports what the headers declare and nothing else, and does not link to CUDA.
diff <(nm -D --defined-only "$library" | awk '{print $3}' | sort) \
    <(cc -E "${flags[0]}" "$prefix/include/tensorferry/ferry.h" | grep -oP '\bferry_\w+(?=\()' | sort -u)
if readelf -d "$library" | grep -i 'NEEDED.*cuda'; then exit 1; fi

# So does the all-reduce's, if it was built. Only that one links to MPI.
if readelf -d "$library" | grep -i 'NEEDED.*mpi'; then exit 1; fi
if pkg-config --exists tensorferry_mpi; then
    diff <(nm -D --defined-only "${library%.so}_mpi.so" | awk '{print $3}' | sort) \
        <(grep -oP '\bferry_\w+(?=\([^)])' "$prefix/include/tensorferry/reduce.h" | sort -u)
    read -ra flags < <(pkg-config --cflags --libs tensorferry_mpi)
    mpicc -std=c11 "$source/examples/train_digits.c" "${flags[@]}" -lm -o "$prefix/example"
fi
