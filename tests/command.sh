#!/usr/bin/env bash
# command.sh TENSORFERRY EXAMPLES: runs the command and the examples as a user would.
set -u
ferry=$(realpath "$1")
examples=$(realpath "$2")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder" || exit 1
passed=0
failed=0

# expect STATUS STREAM TEXT COMMAND...: the command exits so, with TEXT on `out` or `err`.
expect() {
    local status=$1 stream=$2 text=$3
    shift 3
    "$@" >out 2>err
    local got=$?
    if [ "$got" = "$status" ] && grep -qF -- "$text" "$stream" && { [ "$status" = 0 ] || [ ! -s out ]; }; then
        passed=$((passed + 1))
    else
        failed=$((failed + 1))
        echo "FAILED: $* (exit $got; wanted $status and '$text' on $stream)"
        cat out err
    fi
}

# safetensors JSON DATA_BYTES: prints a file with that header, which is ASCII and under 256 bytes.
safetensors() {
    printf "\\x$(printf %02x ${#1})\\0\\0\\0\\0\\0\\0\\0%s" "$1"
    head -c "$2" /dev/urandom
}

header='{"w":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},"e\u001b[2J":{"dtype":"U8","shape":[5000000],"data_offsets":[24,5000024]},"__metadata__":{"format":"pt"}}'
mkdir model
safetensors "$header" 5000024 >model/model.safetensors
head -c -4 model/model.safetensors >short.safetensors

expect 0 out 'threads' "$ferry" info
expect 0 out '"name": "cpu"' "$ferry" info --json
expect 0 out 'tensorferry load PATH' "$ferry" --help
expect 0 out 'tensorferry 1.' "$ferry" --version

expect 0 out '2 tensors, 5.00 MB' "$ferry" inspect model
expect 0 out '24 B  [2, 3]' "$ferry" inspect model
expect 0 out 'e\x1b[2J' "$ferry" inspect model
expect 0 out 'metadata format = pt' "$ferry" inspect model
expect 0 out '"name": "e\u001B[2J"' "$ferry" inspect model --json

named='mon modèle/重み.safetensors'
mkdir 'mon modèle'
safetensors '{"\u91cd\u307f":{"dtype":"U8","shape":[],"data_offsets":[0,1]},"\n\u007f\u009b\u202e":{"dtype":"I8","shape":[],"data_offsets":[1,2]},"__metadata__":{"\u0007":"\r"}}' 2 >"$named"
expect 0 out '重み     uint8' env LC_ALL=C "$ferry" inspect 'mon modèle' # each is two columns wide
expect 0 out '\x0a\x7f\x9b\u202e  int8' "$ferry" inspect "$named"
expect 0 out 'metadata \x07 = \x0d' "$ferry" inspect "$named"
expect 0 out '"name": "\n\u007F\u009B\u202E"' "$ferry" inspect "$named" --json
expect 0 out 'in 2 files' "$ferry" convert "$named" 'à part' --max-shard-size 1
expect 0 out 'verified' "$ferry" load 'à part' --verify
rm 'à part/model.safetensors.index.json'
expect 0 out '2 tensors, 2 B, in 2 files' "$ferry" inspect 'à part'
cp "$named" 'à part/model.fp16.safetensors'
expect 1 err 'à part is ambiguous' "$ferry" load 'à part'

expect 0 out 'loaded 2 tensors, 5.00 MB, onto cpu' "$ferry" load model --device cpu
expect 0 out 'verified' "$ferry" load --verify model/model.safetensors
expect 0 out '"verified": true' "$ferry" load model --verify --read direct --json
expect 0 out 'cast 1 of them to bfloat16' "$ferry" load model --dtype bf16 --verify
expect 0 out '"loaded_bytes": 5000048' "$ferry" load model --dtype float64 --verify --json
if command -v script >/dev/null; then
    expect 0 out '100%' script -qec "'$ferry' load model" /dev/null
fi

expect 0 out 'converted 2 tensors, 5.00 MB, into 5.00 MB in 2 files' \
    "$ferry" convert model shards --dtype bf16 --max-shard-size 1MB
expect 0 out 'model-00002-of-00002.safetensors' cat shards/model.safetensors.index.json
expect 0 out '12 B  [2, 3]' "$ferry" inspect shards
expect 0 out 'metadata format = pt' "$ferry" inspect shards
expect 0 out '"files": 1' "$ferry" convert shards shards --json
expect 0 out 'model.safetensors 1' sh -c 'echo $(ls -A shards) $(ls -A shards | wc -l)'
expect 0 out 'same' sh -c 'for m in model shards; do tail -c 5000000 $m/model.safetensors >$m.tail; done
    cmp model.tail shards.tail && echo same'

expect 1 err 'is one file, but the tensors make 2 shards' "$ferry" convert model one.safetensors --max-shard-size 1MB
expect 1 err 'File too large' sh -c "ulimit -f 100; '$ferry' convert model one.safetensors"
expect 1 err 'cannot save in absent/' "$ferry" convert model absent/one.safetensors
expect 1 err 'short.safetensors: it is cut short: 4 bytes are missing' "$ferry" load short.safetensors
expect 1 err 'cannot open absent' "$ferry" inspect absent
expect 1 err 'tensorferry: ' "$ferry" load model --device cuda:63
expect 1 err 'cannot write the report' sh -c "'$ferry' info >/dev/full"
expect 1 err 'cannot write a checkpoint in absent' "$ferry" bench cached --dir absent --json

expect 2 err 'no command' "$ferry"
expect 2 err 'there is no command "fly"' "$ferry" fly
expect 2 err 'load needs a PATH' "$ferry" load
expect 2 err 'convert needs a PATH and an OUT' "$ferry" convert model
expect 2 err '--max-shard-size takes a size' "$ferry" convert model out --max-shard-size 5G
expect 2 err 'unexpected argument "more"' "$ferry" inspect model more
expect 2 err 'unexpected argument "<URL>"' "$ferry" inspect model 'http://127.0.0.1/m?key=1'
expect 2 err 'no command "<URL>"' "$ferry" 'http://127.0.0.1/m?key=1'
expect 2 err 'inspect does not take --verify' "$ferry" inspect model --verify
expect 2 err 'usage:' "$ferry" load model --wrong
expect 2 err 'is not a device' "$ferry" load model --device tpu
expect 2 err '--dtype takes float16' "$ferry" load model --dtype uint8
expect 2 err 'not "half"' "$ferry" load model --dtype half
expect 2 err '--read takes' "$ferry" load model --read fast
expect 2 err 'there is no benchmark "slow"' "$ferry" bench slow

expect 0 out '"work": "10,000 x 4 KiB back down"' "$ferry" bench startup many --json

expect 0 out 'w is at' "$examples/load_checkpoint" model
expect 0 out 'bias: 7 8 9' "$examples/upload_batch"
expect 0 out 'first pixel: -1.000 1.000 -0.600 0.000' "$examples/normalise_images"
expect 0 out ', 0 wrong labels' "$examples/nearest"

echo "$passed passed, $failed failed"
[ "$failed" = 0 ]
