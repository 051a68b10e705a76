#!/usr/bin/env bash
# mutants.sh FERRY_TESTS [RIG]: skips each wait of waits.txt in turn, in a build with FERRY_MUTANTS.
# The test that guards the wait must pass with it, and fail without it. A real GPU cannot be made
# to lose every race, so there a test that does not notice is only reported.
set -euo pipefail
export program=$1 rig=${2:-strict}
scratch=$(mktemp -d)
export scratch
trap 'rm -rf "$scratch"' EXIT

# try WAIT TEST
try() {
    local test=$2 folder
    folder=$(mktemp -d -p "$scratch")
    run() {
        (FERRY_SKIPPED_WAIT=$1 TMPDIR=$folder timeout "${FERRY_MUTANT_SECONDS:-60}" \
            "$program" "$rig" "$test" || exit) >"$folder/log" 2>&1
    }
    run "" || true
    if [ "$rig" != strict ] && grep -qF "SKIPPED ] ${test#*.}" "$folder/log"; then
        echo "skipped: $1 by $test"
    elif ! grep -qF "OK ] ${test#*.}" "$folder/log"; then
        echo "FAILS WITH ITS WAIT: $1 by $test"
    elif run "$1" && run "$1" && run "$1"; then # a run can be lucky enough to win the race
        echo "UNNOTICED: $1 by $test"
    else
        echo "noticed: $1 by $test"
    fi
}
export -f try

grep '^[a-z]' "$(dirname "$0")/waits.txt" |
    xargs -L 1 -P "${JOBS:-1}" bash -c 'try "$@"' try | tee "$scratch/results"
! grep -q -e '^FAILS' "$scratch/results" && { [ "$rig" != strict ] || ! grep -q '^UNNOTICED' "$scratch/results"; }
