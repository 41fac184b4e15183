#!/bin/bash
# Runs COMMAND as two ranks on two pretend machines: each has a core and a network namespace of its
# own, and a link of RATE joins them. Needs root and iproute2. Nothing outlives the script.
# SLOW_LINK_CORES names the two cores; the default is "0 1".
set -euo pipefail

if [ $# -lt 2 ]; then
  echo "usage: slow_link.sh RATE COMMAND...   (RATE is such as 500mbit or 2gbit, or none)" >&2
  exit 2
fi
if [ -z "${SLOW_LINK_INSIDE:-}" ]; then
  # The namespaces' names live in this mount namespace, and so end with it.
  SLOW_LINK_INSIDE=1 exec unshare --net --mount bash "$0" "$@"
fi
rate=$1
shift

mkdir -p /run/netns
mount -t tmpfs none /run/netns
ip link add br0 type bridge
ip link set br0 up
for rank in 0 1; do
  ip netns add "m$rank"
  ip link add "v$rank" type veth peer name eth0 netns "m$rank"
  ip link set "v$rank" master br0 up
  ip -n "m$rank" addr add "10.77.0.$((rank + 1))/24" dev eth0
  ip -n "m$rank" link set eth0 up
  ip -n "m$rank" link set lo up
  if [ "$rate" != none ]; then
    ip netns exec "m$rank" tc qdisc add dev eth0 root tbf rate "$rate" burst 256k latency 50ms
  fi
done

export WORLD_SIZE=2 MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 LOCAL_RANK=0
export LOCKSTEP_TOKEN=link GLOO_SOCKET_IFNAME=eth0
read -ra cores <<<"${SLOW_LINK_CORES:-0 1}"
pids=()
for rank in 0 1; do
  # With a host name each, the ranks do not try to share memory.
  # shellcheck disable=SC2016
  RANK=$rank ip netns exec "m$rank" unshare --uts sh -c 'hostname "$0"; exec "$@"' "m$rank" \
    taskset -c "${cores[rank]}" timeout 200 "$@" &
  pids+=($!)
done
trap 'kill "${pids[@]}" 2>/dev/null' INT TERM

status=0
for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
exit "$status"
