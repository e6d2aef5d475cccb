#!/usr/bin/env bash
# librlx.so exports its API and nothing else, needs only the C library, and is small.
#
# Usage: library.sh LIBRARY INCLUDE_DIR
set -euo pipefail
library=$1

fail() {
    echo "$library $*" >&2
    exit 1
}

# A symbol of type A is the name of a version.
exported=$(nm --dynamic --defined-only "$library" | awk '$2 != "A" { print $3 }' | cut -d@ -f1)
declared=$(grep -ohP '^RLX_API [^(]*?\Krlx\w+(?=\()' "$2"/rlx/*.h)
diff <(sort -u <<<"$declared") <(sort -u <<<"$exported") ||
    fail "lacks the functions marked <, or exports the undeclared ones marked >"

needed=$(readelf --dynamic "$library" | grep -oP '\(NEEDED\).*\[\K[^]]+')
if grep -vE '^(lib(c|m|dl|rt|pthread)\.so|ld-linux)' <<<"$needed"; then
    fail "links more than the C library"
fi

bytes=$(stat --dereference --format=%s "$library")
((bytes < 20 * 1000 * 1000)) || fail "has $bytes bytes, which is 20 MB or more"
