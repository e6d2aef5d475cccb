#!/usr/bin/env bash
# Builds NVIDIA's nccl-tests as they are, against the toolkit's NCCL, and runs each of them on the
# drop-in, with a rank on every GPU. They check their own results.
#
# Usage: nccl_tests.sh NCCL_TESTS_SOURCE OUTPUT_DIR DROP_IN CUDA_HOME GPUS
set -euo pipefail
shopt -s failglob
output=$(realpath -m "$2") drop_in=$(realpath "$3") gpus=$5

make -C "$1" -j "$(nproc)" BUILDDIR="$output" CUDA_HOME="$4" NVCC_GENCODE=-arch=native

status=0
run() {
    local log
    echo "# $*"
    if ! log=$(NCCL_DEBUG=VERSION LD_PRELOAD=$drop_in timeout 120 "$@" 2>&1); then
        status=1 log+=$'\nFAILED'
    elif [[ $log != *"NCCL version 2.28.9+rlx"* ]]; then
        status=1 log+=$'\nFAILED: the drop-in was not used'
    fi
    echo "$log"
}

few=(-b 8 -e 4M -f 64 -n 2 -w 1)
for program in "$output"/*_perf; do
    # It takes only a power of two.
    [[ $program != */hypercube_perf ]] || ((!(gpus & (gpus - 1)))) || continue
    run "$program" -g "$gpus" -b 8 -e 128M -f 8
done
run "$output/all_reduce_perf" -g "$gpus" "${few[@]}" -d all -o all
run "$output/all_reduce_perf" -t "$gpus" "${few[@]}" -p 1
for flags in "-G 2" "-m 4" "-R 1" "-R 2" "-y 1"; do
    # shellcheck disable=SC2086
    run "$output/all_reduce_perf" -g "$gpus" "${few[@]}" $flags
done
exit $status
