#!/usr/bin/env bash
# librlx.so exports its API, versioned, and nothing else, needs only the C library, and is small.
#
# Usage: library.sh LIBRARY INCLUDE_DIR VERSION_SCRIPT
set -euo pipefail
library=$1

fail() {
    echo "$library $*" >&2
    exit 1
}

# Each name that the script lists, as name@@version.
listed=$(awk '/^RLX_/ { version = $1 } /^ +rlx[A-Za-z0-9_]+;$/ { print $1 "@@" version }' "$3" |
    tr -d ';' | sort)
declared=$(grep -ohP '^RLX_API [^(]*?\Krlx\w+(?=\()' "$2"/rlx/*.h | sort -u)
diff <(echo "$declared") <(cut -d@ -f1 <<<"$listed" | sort -u) ||
    fail "has functions (<) that $3 lacks, or that lists undeclared ones (>)"

# A symbol of type A is the name of a version.
exported=$(nm --dynamic --defined-only "$library" | awk '$2 != "A" { print $3 }' | sort)
diff <(echo "$listed") <(echo "$exported") ||
    fail "lacks symbols (<) that $3 lists, or exports others (>)"

major=$(grep -oP '^#define RLX_MAJOR \K\d+' "$2/rlx/rlx.h")
soname=$(readelf --dynamic "$library" | grep -oP '\(SONAME\).*\[\K[^]]+')
[[ $soname == "librlx.so.$major" ]] || fail "has the soname $soname"

needed=$(readelf --dynamic "$library" | grep -oP '\(NEEDED\).*\[\K[^]]+')
if grep -vE '^(lib(c|m|dl|rt|pthread)\.so|ld-linux)' <<<"$needed"; then
    fail "links more than the C library"
fi

bytes=$(stat --dereference --format=%s "$library")
((bytes < 20 * 1000 * 1000)) || fail "has $bytes bytes, which is 20 MB or more"
