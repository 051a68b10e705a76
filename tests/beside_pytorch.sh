#!/bin/sh
# beside_pytorch.sh LIBRARY: runs beside_pytorch.py where it can run, and otherwise reports a skip.
if ! python3 -c 'import safetensors, torch; assert torch.cuda.is_available()' 2>/dev/null; then
    echo "skipped: it needs PyTorch, safetensors and a GPU"
    exit 77
fi
exec python3 "$(dirname "$0")/beside_pytorch.py" "$1"
