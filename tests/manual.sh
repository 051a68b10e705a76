#!/usr/bin/env bash
# manual.sh BUILD EXAMPLE...: checks the examples that manual.cmake wrote, and the calls in the tables
# of docs/migrating.md, as both C11 and C++20.
build=$(realpath "$1")
shift
. "$(dirname "$0")/consumer/common.sh"
strict+=(-I"$source/include" -I"$source/tests")
languages=("cc -std=c11 -x c" "c++ -std=c++20 -Wno-missing-field-initializers -x c++")

# A fragment is statements, unless it defines a function.
echo '#include "manual_names.h"' | tee fragments.c >tables.c
for example; do
    name=$(basename "${example%.*}" | tr - _)
    if [[ $example = *.c ]]; then
        for compile in "${languages[@]}"; do
            $compile "${strict[@]}" "$example" -L"$build" -ltensorferry -o "$name"
            LD_LIBRARY_PATH=$build "./$name" | diff "${example%.c}.txt" -
        done
    else
        code="#include \"$example\""
        grep -q '^{' "$example" || printf -v code 'void %s() {\n%s\n}' "$name" "$code"
        printf 'namespace page_%s {\n%s\n}\n' "${name%_*}" "$code" >>fragments.c
    fi
done
lenient=(-Wno-unused -Wno-unused-result -fsyntax-only)
${languages[1]} "${strict[@]}" "${lenient[@]}" fragments.c # suites/manual.c runs them as C

# Each piece of code in a table's last column is an expression.
awk -F ' [|] ' '
    /^## / {
        kind = /Quantizer/ ? "quantize" : /SGD/ ? "reducer" : /Faiss/ ? "placement" : "batch"
    }
    /^[|] / && $2 !~ /^(---|TensorFerry|nothing:)/ {
        printf "#line %d \"docs/migrating.md\"\n", NR
        count = split($2, parts, "`")
        if (count < 3)
            print "#error this row has no code"
        printf "void row_%d(void) { ferry_%s_options options;", NR, kind
        for (i = 2; i < count; i += 2)
            printf " (void)(%s);", parts[i]
        print " }"
    }' "$source/docs/migrating.md" >>tables.c
grep -q ferry_sync_to_host tables.c
for compile in "${languages[@]}"; do
    $compile "${strict[@]}" "${lenient[@]}" tables.c
done
