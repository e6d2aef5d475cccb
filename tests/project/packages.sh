#!/usr/bin/env bash
# The tarball and the .debs work wherever they are unpacked: programs, CMake package and rlx.pc.
#
# Usage: packages.sh SOURCE_DIR BUILD_DIR
set -euo pipefail
source=$1 build=$2

fail() {
    echo "$*" >&2
    exit 1
}

skip() {
    echo "skipped: $*"
    exit 77
}

all_reduces() { "$@" | grep 'rank 3: .* = 10'; }

files_in() { (cd "$1" && find . ! -type d | sort); }

check_tree() {
    local prefix=$1 file
    if grep -rIlP "(?<![\w.])(\Q$source/\E|\Q$build/\E|\Q$work/\E)" "$prefix"; then
        fail "those files hold an absolute path"
    fi
    if find "$prefix" -name 'libcuda*' | grep .; then
        fail "the simulated GPU was installed"
    fi
    if find "$prefix" -name 'libnccl*' ! -path '*/nccl/*' | grep .; then
        fail "the drop-in is outside its own folder"
    fi
    while read -r file; do
        ldd "$file" | grep "librlx.* => $prefix/" >/dev/null || fail "$file does not find its library"
    done < <(find "$prefix" -type f \( -path '*/bin/*' -o -name 'libnccl*' \) ! -name '*.py')
    "$prefix/bin/rlx-info" >/dev/null
    "$prefix/bin/all_reduce_perf" --ranks 2 --mem host -b 8 -e 8 -n 1 -w 0
}

# Each public call has a page of its own, which shows its arguments.
check_manual() {
    local name
    [[ -f $1/share/doc/rlx/docs/installing.md ]] || fail "the manual was not installed"
    [[ -d $build/man ]] || { echo "There is no Doxygen, and so there are no manual pages." && return; }
    while read -r name; do
        grep -q "$name.* (" "$1/share/man/man3/$name.3" || fail "$name has no manual page"
    done < <(grep -ohP '^RLX_API .*?\Krlx\w+(?=\()|^static inline \w+ \Krlx\w+MPI(?=\()' \
        "$1"/include/rlx/*.h)
}

use_by_cmake() {
    "$CMAKE" -S "$work/consumer" -B "$work/consumer/build" -DCMAKE_PREFIX_PATH="$1"
    "$CMAKE" --build "$work/consumer/build"
    all_reduces "$work/consumer/build/consumer"
}

use_by_pkg_config() {
    local flags
    local -x PKG_CONFIG_LIBDIR
    PKG_CONFIG_LIBDIR=$(dirname "$(find "$1" -name rlx.pc)")
    read -ra flags < <(pkg-config --cflags --libs rlx)
    "$CC" "$work/consumer/all_reduce_host.c" "${flags[@]}" -o "$work/example"
    all_reduces env LD_LIBRARY_PATH="$(pkg-config --variable=libdir rlx)" "$work/example"
}

check_control_files() {
    local deb name depends library=("$work"/librlx[0-9]*.deb) needs_library
    needs_library="$(dpkg-deb --field "${library[0]}" Package) (= $(dpkg-deb --field "${library[0]}" Version))"
    dpkg-deb --info "${library[0]}" triggers | grep ldconfig
    dpkg-deb --field "${library[0]}" Recommends Suggests | tr '\n' ' ' | grep 'libssl.*libpmix2'
    for deb in "$work"/*.deb; do
        name=$(dpkg-deb --field "$deb" Package) depends=$(dpkg-deb --field "$deb" Depends)
        echo "$name: $depends"
        case $name in
        librlx[0-9]*) [[ $depends =~ ^libc6\ \([^,]*$ ]] || fail "$name must need only libc6" ;;
        librlx-dev | librlx-nccl | rlx-tools)
            [[ $depends == *"$needs_library"* ]] || fail "$name does not need $needs_library"
            ;;
        *) fail "$name is unexpected: an install() rule may lack its COMPONENT" ;;
        esac
    done
    if ldd "$work/root/usr/bin/all_reduce_perf" | grep -E 'libmpi.* => (/usr)?/lib/'; then
        dpkg-deb --field "$work"/rlx-tools_*.deb Depends | grep mpi || fail "rlx-tools needs MPI"
    fi
}

command -v pkg-config >/dev/null || skip "there is no pkg-config"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset DESTDIR LD_LIBRARY_PATH
cd "$work"
cp -r "$source/tests/project/consumer" .
cp "$source/examples/all_reduce_host.c" consumer

"$CPACK" --config "$build/CPackConfig.cmake" -B "$work"
rm -r _CPack_Packages

mkdir tarball
tar -xf rlx-*.tar.gz --strip-components=1 -C tarball
check_tree "$work/tarball"
check_manual "$work/tarball"
use_by_cmake "$work/tarball"
use_by_pkg_config "$work/tarball"

command -v dpkg-shlibdeps >/dev/null || skip "the tarball works, but .debs need dpkg-dev"
for deb in *.deb; do
    dpkg-deb --extract "$deb" root
done
diff <(files_in tarball) <(files_in root/usr) || fail "the .debs and the tarball differ"
rm -r tarball
check_control_files
check_tree "$work/root/usr"
use_by_pkg_config "$work/root/usr"
