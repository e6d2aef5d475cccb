#!/usr/bin/env bash
# Each public header compiles alone, as strict C99 and as C++.
#
# Usage: headers.sh INCLUDE_DIR [with-mpi MPI_INCLUDE_DIR...]
set -euo pipefail

flags=(-fsyntax-only -Wall -Wextra -Werror -pedantic -I "$1")
for header in "$1"/rlx/*.h; do
    name=rlx/$(basename "$header")
    extra=()
    if [[ $name == rlx/mpi*.h ]]; then
        [[ ${2:-} == with-mpi ]] || continue
        for folder in "${@:3}"; do
            extra+=(-isystem "$folder")
        done
    fi
    echo "$name"
    program="#include <$name>
        #include <$name>
        rlxConfig_t config = RLX_CONFIG_INITIALIZER;
        int is_host(rlxStream_t stream) { return stream == RLX_STREAM_HOST; }"
    "$CC" -x c -std=c99 "${flags[@]}" "${extra[@]}" - <<<"$program"
    "$CXX" -x c++ -std=c++11 "${flags[@]}" "${extra[@]}" - <<<"$program"
done
