#!/usr/bin/env bash
# released.sh BUILD: compiles the command and the examples of release 1.0.0 with that release's
# headers and symbol versions, and runs them with this build's shared library.
release=e9578f3
build=$(realpath "$1")
. "$(dirname "$0")/consumer/common.sh"
if ! git -C "$source" cat-file -e "$release^{commit}" 2>/dev/null; then
    echo "skipped: it needs a git clone that has commit $release"
    exit 77
fi
git -C "$source" archive "$release" bench cli examples include src/exports.map | tar -x

# The programs link with empty functions in place of the released library.
functions=$(grep -oE 'ferry_\w+' src/exports.map)
printf 'void %s(void) {}\n' $functions >stub.c
cc -shared stub.c -Wl,--version-script=src/exports.map,-soname=libtensorferry.so.1 -o libtensorferry.so
link=(-w -D_GNU_SOURCE -I. -Iinclude -L. -ltensorferry -lm -Wl,-z,now)

{
    printf 'void %s(void);\n' $functions
    echo "void (*all[])(void) = {$(printf '%s, ' $functions)}; int main(void) { return 0; }"
} >every_function.c
cc every_function.c "${link[@]}" -o every_function
for example in load_checkpoint nearest normalise_images upload_batch; do
    cc "examples/$example.c" "${link[@]}" -o "$example"
done
c++ examples/transpose.cpp "${link[@]}" -o transpose
rm bench/{allreduce,make_checkpoint,peer_cuda}.c
cc cli/*.c bench/*.c "${link[@]}" $(pkg-config --cflags --libs jansson) -o tensorferry

export LD_LIBRARY_PATH=$build
./every_function
./upload_batch | grep 'bias: 7 8 9'
./normalise_images | grep 'first pixel: -1.000 1.000 -0.600 0.000'
./nearest | grep ', 0 wrong labels'
./transpose saved.safetensors
./load_checkpoint saved.safetensors | grep 'transposed is at'
./tensorferry info | grep threads
./tensorferry inspect saved.safetensors | grep -F '12 B  [3, 2]'
# The save needs metadata: the changelog lists an empty array of it as an error.
header='{"w":{"dtype":"BF16","shape":[6],"data_offsets":[0,12]},"__metadata__":{"a":"b"}}'
{ printf "\\x$(printf %x ${#header})\\0\\0\\0\\0\\0\\0\\0%s" "$header" && tail -c 12 saved.safetensors; } >w.safetensors
./tensorferry convert w.safetensors wider.safetensors --dtype float32
[ "$(tail -c 24 wider.safetensors | od -An -w24 -tf4 | xargs)" = '1 4 2 5 3 6' ]
./tensorferry load wider.safetensors --dtype float16 --verify | grep verified
