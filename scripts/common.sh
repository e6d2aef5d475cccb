# shellcheck shell=bash
# What scripts/run, scripts/test and .ci/run share: packages, the build, and the environment.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$(realpath --canonicalize-missing "${BUILD_DIR:-$root/build}")
jobs=$(nproc)
# shellcheck disable=SC2034 # for the scripts that run tests, many of which mostly wait
test_jobs=$((2 * jobs)) test_packages=(dpkg-dev file jq libgtest-dev python3)

fail() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

is_installed() {
    [[ $(dpkg-query --show --showformat='${db:Status-Status}\n' "$1" 2>/dev/null) == installed* ]]
}

# Installs those of the named Debian packages that are missing, and fails if it cannot.
install_packages() {
    local package missing=() as_root=()

    if ! command -v apt-get >/dev/null; then
        echo "There is no apt-get here, so this assumes that you have the likes of: $*"
        return
    fi
    for package; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    echo "Installing: ${missing[*]}"
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null || ! sudo true; then
            echo "That takes root, and this account has no sudo." >&2
            return 1
        fi
        as_root=(sudo)
    fi
    # One broken package source fails the update, though the others may have all that is needed.
    "${as_root[@]}" apt-get -qq update || echo "apt-get update failed; trying with what it has"
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install --yes --no-install-recommends "${missing[@]}"
}

# Installs what a build needs, and the named packages. An MPI, UCX, libfabric or CMake from
# elsewhere is kept. The CUDA toolkit is used if it is there, and never installed.
install_build_packages() {
    local packages=(gcc g++ libc6-dev libhwloc-dev make pkg-config iproute2 "$@")

    command -v cmake >/dev/null || packages+=(cmake)
    has_header ucp/api/ucp.h || packages+=(libucx-dev)
    has_header rdma/fabric.h || packages+=(libfabric-dev)
    if ! command -v mpirun >/dev/null || ! has_mpi_headers; then
        packages+=(openmpi-bin libopenmpi-dev)
    fi
    install_packages "${packages[@]}"
}

# For a user who may have no root, as on most clusters: nearly all of those packages are optional.
try_to_install_build_packages() {
    install_build_packages "$@" && return
    if ! command -v cmake >/dev/null || ! command -v "${CC:-cc}" >/dev/null; then
        fail "rlx needs CMake and a C compiler: have those installed, then try again"
    fi
    echo "Going on without them."
}

# Debian's mpicc comes in another package than the headers that it needs.
has_mpi_headers() {
    echo '#include <mpi.h>' | mpicc -E -x c - >/dev/null 2>&1
}

has_header() {
    echo "#include <$1>" | cc -E -x c - >/dev/null 2>&1
}

# Configures the optimised build; the arguments go to CMake.
configure() {
    cmake -S "$root" -B "$build" "$@"
}

# Everything here runs on one machine, so it talks over loopback and shared memory only.
stay_on_this_machine() {
    export RLX_SOCKET_IFNAME=lo FI_PROVIDER=net,tcp
    export OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo
    export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
    # Open MPI 4 and 5 each refuse more ranks than cores unless they are told, in their own words.
    export OMPI_MCA_rmaps_base_oversubscribe=1
    export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    if ((EUID == 0)); then
        export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    fi
}

build_targets() {
    cmake --build "$build" --parallel "$jobs" --target "$@"
}
