#!/usr/bin/env bash
# Runs a command on two nodes whose first interface, dead0, is up and leads nowhere.
set -euo pipefail
# shellcheck source=scripts/cluster
source "$(dirname "$0")/../../scripts/cluster"

cluster_isolate "$0" "$@"
cluster_make_nodes 2
cluster_make_wire dead0
cluster_make_wire eth0
for node in node1 node2; do
    cluster_cut "$node" dead0
done
cluster_mpirun 1,1 eth0 "$@"
