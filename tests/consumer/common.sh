# What ../install.sh, ../embed.sh and ../released.sh share. It moves to a scratch folder.
set -euo pipefail
source=$(realpath "$(dirname "$0")/..")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset LD_LIBRARY_PATH
strict=(-Wall -Wextra -Wpedantic -Werror)

# build_consumer FOLDER CMAKE_FLAGS...
build_consumer() {
    cmake -S "$source/tests/consumer" -G Ninja -B "$@" >/dev/null
    cmake --build "$1" -j 1 >log || { cat log && return 1; }
}

# save_and_load CPP_FOLDER C_FOLDER: one program saves 1 4 2 5 3 6 as bfloat16, and one loads that.
save_and_load() {
    "$1/from_cpp" saved.safetensors
    [ "$(tail -c 12 saved.safetensors | od -An -tx2)" = ' 3f80 4080 4000 40a0 4040 40c0' ]
    "$2/from_c" saved.safetensors | grep transposed
    rm saved.safetensors
}

# use_plugin FOLDER: the plug-in prints the version as the headers' numbers, and as the library's.
use_plugin() {
    "$1/plugin_host" "$1/libplugin.so" | grep -E '^([0-9.]+) \1$'
}

# use_prefix PREFIX: builds and runs programs with what is installed there: in C++ by CMake, and in
# C by pkg-config, whose flags it leaves in `flags`.
use_prefix() {
    build_consumer only_cpp -DCMAKE_PREFIX_PATH="$1" -DLANGUAGES=CXX
    use_plugin only_cpp
    PKG_CONFIG_PATH=$(find "$1" -name pkgconfig)
    export PKG_CONFIG_PATH
    if pkg-config --exists tensorferry_mpi; then
        only_cpp/with_mpi
        mpicc -std=c11 "$source/examples/train_digits.c" $(pkg-config --cflags --libs tensorferry_mpi) \
            -lm -o with_mpi
        if ldd with_mpi | grep 'not found'; then exit 1; fi
    fi
    read -ra flags < <(pkg-config --cflags --libs tensorferry)
    cc -std=c11 "${strict[@]}" "$source/examples/load_checkpoint.c" "${flags[@]}" -o from_c
    save_and_load only_cpp .
}
