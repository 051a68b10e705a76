#!/usr/bin/env bash
# run.sh BUILD SECONDS: fuzzes each parser for so long. The corpora, and any input that broke an
# invariant, stay in BUILD/fuzz. To try one again, run ../fuzz_PARSER FILE there.
set -euo pipefail
seeds=$(realpath "$(dirname "$0")/seeds.sh")
mkdir -p "$1/fuzz"
cd "$1/fuzz"
"$seeds"
../fuzz_format_seeds
for parser in header index pieces gguf npy pickle zip remote; do
    setarch -R "../fuzz_$parser" "$parser" -dict=dictionary -max_total_time="$2" -max_len=8192 \
        -timeout=10 -rss_limit_mb=1024 -artifact_prefix="$parser-" -print_final_stats=1
done
