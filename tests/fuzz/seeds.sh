#!/usr/bin/env bash
# seeds.sh: fills the working directory with the fuzz targets' first inputs, their dictionary, and
# the shards that an index may name.
set -euo pipefail
export LC_ALL=C # lengths are in bytes
mkdir -p header index pieces remote model/sub

# safetensors PATH DATA_BYTES JSON
safetensors() {
    local length
    printf -v length '\\x%02x\\x%02x\\0\\0\\0\\0\\0\\0' $((${#3} % 256)) $((${#3} / 256))
    { printf "$length%s" "$3" && head -c "$2" /dev/zero; } >"$1"
}

# tensor NAME DTYPE SHAPE START END
tensor() { printf '"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%s,%s]}' "$@"; }

repeat() { for ((i = 0; i < $2; i++)); do printf %s "$1"; done; }

long_name=$(repeat 層 400)
safetensors header/empty 0 '{}      '
safetensors header/plain 28 "{$(tensor w F32 2,3 0 24),$(tensor b BF16 2 24 28)}"
safetensors header/packed 7 "{$(tensor q F4 2,4 3 7),$(tensor r F6_E2M3 4 0 3)}"
safetensors header/hollow 8 "{$(tensor s I64 '' 0 8),$(tensor z U8 0,4294967296 8 8)}"
safetensors header/metadata 1 "{\"__metadata__\":{\"format\":\"pt\",\"\":\"\\\\\"},$(tensor x BOOL 1 0 1)}"
safetensors header/names 2 "{$(tensor 'é\u001b\"\ud83d\ude00' U8 1 0 1),$(tensor "$long_name" I8 1 1 2)}"
safetensors header/escaped 0 '{"\u005F_metadata__":{"a":""},"x":{"dtype":"U8","sh\u0061pe":[0,1],"data_offsets":[0,0]}}'
safetensors header/rank 1 "{$(tensor x U8 "$(repeat 1, 31)1" 0 1)}"
safetensors header/nested 1 "{\"x\":{\"extra\":$(repeat [ 62)1.5e3,null$(repeat ] 62),
    \"shape\":[],\"data_offsets\":[0,1],\"dtype\":\"U8\"}}"

safetensors pieces/rows 12 "{$(tensor 'w[0:1/3,0:2/2]' I16 1,2 0 4),$(tensor 'w[1:3/3,0:2/2]' I16 2,2 4 12)}"
safetensors pieces/nested 7 "{$(tensor 'w[0:2/3,0:1/2]' U8 2,1 0 2),$(tensor 'w[0:2/3,1:2/2]' U8 2,1 2 4),
    $(tensor 'w[2:3/3,0:2/2]' U8 1,2 4 6),$(tensor v U8 '' 6 7)}"
safetensors pieces/packed 3 "{$(tensor 'q[0:2/6]' F4 2 0 1),$(tensor 'q[2:6/6]' F4 4 1 3)}"

safetensors model/1 2 "{\"__metadata__\":{\"k\":\"1\"},$(tensor a U8 1 0 1),$(tensor b U8 1 1 2)}"
safetensors model/2 2 "{\"__metadata__\":{\"k\":\"2\"},$(tensor b U8 '' 0 1),$(tensor c I8 1 1 2)}"
safetensors 'model/sub/é 3' 4 "{$(tensor 層 F32 1 0 4)}"
safetensors model/short 0 "{$(tensor a U8 1 0 1)}"
safetensors outside 1 "{$(tensor a U8 1 0 1)}" # sound, but no index may reach it

echo '{"weight_map":{}}' >index/empty
echo '{"metadata":{"total_size":3},"weight_map":{"a":"1","b":"2","c":"2"}}' >index/plain
printf '\xef\xbb\xbf{\r\n"extra":[1.5,{}],\r\n"weight_map":{"層":"./sub//é 3"}}\r\n' >index/windows
echo '{"weight_map":{"a":"sub/../../outside"}}' >index/outside
echo '{"tensorferry":{"version":1,"metadata":{"k":"0"}},"weight_map":{"a":"1"}}' >index/ranks
echo '{"weight_map":{"a":"short"}}' >index/short
echo "{\"weight_map\":{\"$long_name\":\"1\"}}" >index/long

printf %s 'datasets/org/name@refs/pr/1/a b/c.safetensors' >remote/hub
printf %s 'org/name@a%2Fb/' >remote/revision
echo '<?xml version="1.0"?><ListBucketResult><NextContinuationToken>t</NextContinuationToken>
<Contents><Key>p/a&amp;b</Key></Contents><CommonPrefixes><Prefix>p/c/</Prefix></CommonPrefixes>
</ListBucketResult>' >remote/listing
printf '%s\n' '[profile default] ; x' 'region = cn-north-1' 'endpoint_url=http://h:1/' 's3 =' \
    '  addressing_style = virtual' 'aws_access_key_id=a' 'aws_secret_access_key=b' \
    'aws_session_token = c' '[other]' 'role_arn = d' >remote/config

printf '"%s"\n' __metadata__ dtype shape data_offsets weight_map null true '\":{\"' '\":\"' '\",\"' \
    '\":[' '],\"' '[]' '{}' '\\u0000' '\\u005f' '\\u002e' '\\ud800' '\\\\' '\\\"' '\xc2\x9b' \
    '\xef\xbb\xbf' -1 -0 1e9 4294967296 9223372036854775807 18446744073709551616 F4 F6_E3M2 \
    F8_E8M0 F16 C64 ../ ./ sub/ outside general.alignment split.count _parameters _modules _buffers \
    _non_persistent_buffers_set _rebuild_tensor_v3 _rebuild_parameter_with_state \
    _rebuild_from_type_v2 UntypedStorage float4_e2m1fn_x2 big >dictionary
