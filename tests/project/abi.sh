#!/usr/bin/env bash
# abi.c holds, and has a line for every enum value, constant and struct in the headers.
#
# Usage: abi.sh INCLUDE_DIR
set -euo pipefail
pins=$(dirname "$0")/abi.c
program=$(mktemp)
trap 'rm -f "$program"' EXIT

"$CC" -std=c11 -Wall -Werror -I "$1" "$pins" -o "$program"
"$program"

names='^#define \KRLX_\w+(?= )|\brlx\w+(?= = \w+)|^} \Krlx\w+'
enums=$(cat "$1"/rlx/*.h | tr '\n' ' ' | grep -oP 'typedef enum \{.*?\} \Krlx\w+')
unpinned=$(grep -ohP "$names" --exclude='mpi*' "$1"/rlx/*.h | sort -u |
    grep -vxE 'RLX_(API|MAJOR|MINOR|PATCH|VERSION_CODE|\w+_INITIALIZER)' | grep -vxF "$enums" |
    comm -23 - <(grep -oE '\w+' "$pins" | sort -u))
if [[ $unpinned ]]; then
    echo "$pins lacks: $unpinned" >&2
    exit 1
fi
