#!/usr/bin/env bash
# Usage: fallback.sh FAULT NODES COMMAND [argument]...
#
# Runs a rank on each node over UCX, or NET, and makes the file /run/cut once the fault is there.
#
#   cut, unplug   UCX has a wire of its own, which fails at a random moment after /run/running appears
#   outage        so does the other wire, and both return after a second and a half
#   dead          that wire never works
#   bridges       nothing is set, and all nodes have container bridges with the same addresses
set -euo pipefail
# shellcheck source=scripts/cluster
source "$(dirname "$0")/../../scripts/cluster"

cluster_isolate "$0" "$@"
fault=$1 ranks=()
cluster_make_nodes "$2"
shift 2
if [[ $fault == bridges ]]; then
    for ((n = 1; n <= cluster_nodes; n++)); do
        printf '%s\n' "link add name cni0 up type bridge" "address add 10.244.0.1/24 dev cni0" \
            "link add name pod up master cni0 type veth peer name inside" "link set inside up" \
            "link add name br-1a2b up type bridge" "address add 172.18.0.1/16 dev br-1a2b" |
            ip -netns "node$n" -batch -
    done
fi
cluster_make_wire eth0
if [[ $fault != bridges ]]; then
    cluster_make_wire fast0
    export RLX_SOCKET_IFNAME=eth0 RLX_UCX_NET_DEVICES=fast0
    [[ ${NET:-} != ofi ]] || export RLX_SOCKET_IFNAME=eth0,fast0 FI_TCP_IFACE=fast0 FI_NET_IFACE=fast0
fi
[[ $fault != dead ]] || cluster_cut node2 fast0

export RLX_NET=${NET:-ucx} RLX_COMM_ID=10.77.1.1:7000 RLX_SECRET=wired RLX_NRANKS=$cluster_nodes
for ((n = 1; n <= cluster_nodes; n++)); do
    RLX_RANK=$((n - 1)) cluster_enter "node$n" "$@" &
    ranks+=($!)
done
if [[ $fault != dead && $fault != bridges ]]; then
    while [[ ! -e /run/running ]] && kill -0 "${ranks[0]}"; do sleep 0.01; done
    sleep "0.0$((RANDOM % 100))"
    if [[ $fault == outage ]]; then
        for wire in fast0 eth0; do cluster_cut node2 "$wire"; done
        sleep 1.5
        for wire in fast0 eth0; do cluster_mend node2 "$wire"; done
    else
        "cluster_$fault" node2 fast0
    fi
fi
touch /run/cut
for rank in "${ranks[@]}"; do
    wait "$rank"
done
