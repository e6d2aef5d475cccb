#!/usr/bin/env bash
# Another project pulls this one with FetchContent, builds it and runs an all-reduce. It compiles
# the whole library, so it is a stage of .ci/run and not a test of ctest's.
#
# Usage: fetch_content.sh [-DOPTION=value]...
set -euo pipefail
source=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset LD_LIBRARY_PATH

# A repository of the files as they are now, committed or not.
git init --quiet --bare --initial-branch=main "$work/rlx.git"
snapshot=(git -C "$source" --git-dir="$work/rlx.git" --work-tree=. -c user.name=test -c user.email=)
"${snapshot[@]}" add --all
"${snapshot[@]}" commit --quiet --no-gpg-sign --no-verify --message=Snapshot

cd "$work"
cp -r "$source/tests/project/consumer" .
cp "$source/examples/all_reduce_host.c" consumer
cmake -S consumer -B build -DREPOSITORY="file://$work/rlx.git" "$@"
cmake --build build --parallel "$(nproc)"
timeout 60 build/consumer | grep 'rank 3: .* = 10'

if find build -name CPackConfig.cmake -o -name CTestTestfile.cmake -o -name 'libcuda*' \
    -o -name '*_perf' | grep .; then
    echo "as a part of another project, rlx must add no packages, tests or programs" >&2
    exit 1
fi
