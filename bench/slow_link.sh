#!/bin/sh
# slow_link.sh RATE RANKS COMMAND...: runs MPI ranks over TCP, in a network namespace of their own
# where they share a link of RATE, such as 1gbit. It needs iproute2, and the right to unshare.
set -eu
if [ -z "${IN_OWN_NETWORK:-}" ]; then
    IN_OWN_NETWORK=1 exec unshare --user --map-root-user --net "$0" "$@"
fi
rate=$1
ranks=$2
shift 2

ip link set lo up
tc qdisc add dev lo root tbf rate "$rate" burst 256kb latency 50ms
OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo \
    exec "$(dirname "$0")/../scripts/mpirun.sh" "$ranks" "$@"
