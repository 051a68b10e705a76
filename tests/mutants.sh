#!/usr/bin/env bash
# mutants.sh FERRY_TESTS: skips each wait of waits.txt in turn, in a build with FERRY_MUTANTS. The
# tests that guard the wait must pass on the strict device with it, and fail without it.
set -euo pipefail
program=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unnoticed=0

# run SKIPPED_WAIT TEST
run() { (FERRY_SKIPPED_WAIT=$1 TMPDIR=$scratch timeout 60 "$program" strict "$2" || exit) >"$scratch/log" 2>&1; }

while read -r wait test; do
    run "" "$test" && grep -qF "OK ] ${test#*.}" "$scratch/log" || { echo "$test does not pass" && exit 1; }
    # A missing wait is a race, which a run can be lucky enough to win.
    if run "$wait" "$test" && run "$wait" "$test" && run "$wait" "$test"; then
        echo "UNNOTICED: $wait by $test"
        unnoticed=$((unnoticed + 1))
    else
        echo "noticed: $wait by $test"
    fi
done < <(grep '^[a-z]' "$(dirname "$0")/waits.txt")
[ "$unnoticed" = 0 ]
