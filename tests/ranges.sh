#!/usr/bin/env bash
# ranges.sh PROFILER TESTS: the NVTX ranges that a profiler sees while some of the tests run.
# A blocking offload or restore has no size as its range begins.
set -euo pipefail
seen=$(NVTX_INJECTION64_PATH=$1 "$2" strict counters prefetch.a_strided_source_arrives_dense)
for line in 'domain TensorFerry' 'range waiting to start: 3000000' 'range staged upload: 3000000' \
    'range staged download: 3000000' 'range direct DMA: 3000000' 'range host copy: 3000000' \
    'range chunk on the host: ' 'range chunk on the GPU: ' 'range producer: ' \
    'range waiting for a minibatch: ' 'range direct DMA: 0' 'left open: 0'; do
    grep -qF -- "$line" <<<"$seen" || { echo "FAILED: no \"$line\"" && exit 1; }
done
