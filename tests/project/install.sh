#!/usr/bin/env bash
# An installed tree works after it has been moved: its programs, its CMake package and rlx.pc.
#
# Usage: install.sh SOURCE_DIR BUILD_DIR
set -euo pipefail
source=$1 build=$2

if ! command -v pkg-config >/dev/null; then
    echo "skipped: there is no pkg-config"
    exit 77
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
prefix=$work/moved
unset DESTDIR LD_LIBRARY_PATH

"$CMAKE" --install "$build" --prefix "$work/installed"
mv "$work/installed" "$prefix"
if grep -rIlF -e "$source/" -e "$build/" -e "$work/" "$prefix"; then
    echo "those files hold an absolute path" >&2
    exit 1
fi
if find "$prefix" -name 'libcuda*' | grep .; then
    echo "the simulated GPU was installed" >&2
    exit 1
fi

ldd "$prefix/bin/rlx-info" | grep -F "$prefix/"
"$prefix/bin/rlx-info" >/dev/null
"$prefix/bin/all_reduce_perf" --ranks 2 --mem host -b 8 -e 8 -n 1 -w 0

"$CMAKE" -S "$source/tests/project/consumer" -B "$work/consumer" -DCMAKE_PREFIX_PATH="$prefix"
"$CMAKE" --build "$work/consumer"
"$work/consumer/consumer" | grep 'rank 3: .* = 10'

PKG_CONFIG_LIBDIR=$(dirname "$(find "$prefix" -name rlx.pc)")
export PKG_CONFIG_LIBDIR
read -ra flags < <(pkg-config --cflags --libs rlx)
"$CC" "$source/examples/all_reduce_host.c" "${flags[@]}" -o "$work/example"
LD_LIBRARY_PATH=$(pkg-config --variable=libdir rlx) "$work/example" | grep 'rank 3: .* = 10'
