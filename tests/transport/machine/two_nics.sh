#!/usr/bin/env bash
# Runs a command as two ranks, on nodes that have the interfaces of two_sockets.xml, and prints what
# each wire carried. With RDMA=1 they also seem to have its RDMA ports, of which mlx5_2's is down,
# and with RDMA=hidden they lack those ports' devices, as a container may. With RDMA=efa or RDMA=cxi
# the cards seem to be of that kind.
set -euo pipefail
# shellcheck source=scripts/cluster
source "$(dirname "$0")/../../../scripts/cluster"

show_ports() {
    local n states=(ACTIVE ACTIVE DOWN ACTIVE)
    mkdir "/run/class$RLX_RANK"
    cp -dR /sys/class/net "/run/class$RLX_RANK"
    mount --bind "/run/class$RLX_RANK" /sys/class
    mkdir -p "/run/dev$RLX_RANK"/{shm,infiniband}
    for n in null zero urandom; do
        touch "/run/dev$RLX_RANK/$n"
        mount --bind "/dev/$n" "/run/dev$RLX_RANK/$n"
    done
    mount --rbind "/run/dev$RLX_RANK" /dev
    for n in 0 1 2 3; do
        mkdir -p "/sys/class/infiniband_verbs/uverbs$n"
        echo "mlx5_$n" >"/sys/class/infiniband_verbs/uverbs$n/ibdev"
        [[ $RDMA == hidden ]] || touch "/dev/infiniband/uverbs$n"
        mkdir -p "/sys/class/infiniband/mlx5_$n/ports/1"
        echo "4: ${states[n]}" >"/sys/class/infiniband/mlx5_$n/ports/1/state"
    done
    mkdir /sys/class/infiniband/mlx5_0/device
    echo "DRIVER=$RDMA" >/sys/class/infiniband/mlx5_0/device/uevent
    if [[ $RDMA == cxi ]]; then
        rm -r /sys/class/infiniband
        mkdir -p /sys/class/cxi/cxi0
    fi
}

if [[ ${RLX_RANK:-} ]]; then
    [[ ! ${RDMA:-} ]] || show_ports
    exec env "$@"
fi

cluster_isolate "$0" "$@"
cluster_make_nodes 2
for wire in mgmt0 fab0 fab1 fab2 fab3; do
    cluster_make_wire "$wire"
done
export RLX_COMM_ID=10.77.1.1:7000 RLX_SECRET=wired RLX_NRANKS=2
RLX_RANK=1 cluster_enter node2 "$0" "$@" &
RLX_RANK=0 cluster_enter node1 "$0" "$@"
wait $!
cluster_print_bytes >&2
