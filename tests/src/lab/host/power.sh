#!/bin/sh
# LAB NUMBER, run in the host's directory: keeps one host powered, through its reboots, until it halts or is killed.
set -eu
lab=$1 number=$2
name=$lab-$number

while read -r group; do
  mkdir -p "$group"
  echo $$ >"$group/cgroup.procs"
done <cgroups

unplug() {
  ip -n "$lab" link delete "port$number" 2>/dev/null || true
  ip netns delete "$name" 2>/dev/null || true
}

# Each boot gets a new network stack, so that no address, rule or sysctl outlives the last.
plug() {
  ip netns add "$name"
  ip -n "$lab" link add "port$number" up type veth peer name eth0 address "02:77:00:00:00:$((10 + number))" netns "$name"
  [ -e cut ] || ip -n "$lab" link set "port$number" master br0
  ip -n "$name" -batch - <<COMMANDS
link set lo up
link set eth0 up
address add 10.77.0.$((10 + number))/24 dev eth0
address add fd77::$((10 + number))/64 dev eth0 nodad
COMMANDS
}

trap 'unplug; rm -f nspawn.pid powered' EXIT
# The status with which nspawn passes on a request to reboot.
reboot=133
status=$reboot
while [ "$status" = "$reboot" ]; do
  unplug
  plug
  SYSTEMD_NSPAWN_API_VFS_WRITABLE=network SYSTEMD_NSPAWN_LOCK=0 systemd-nspawn --quiet --boot \
    --directory="$PWD/root" --machine="$name" --network-namespace-path="/run/netns/$name" --capability=CAP_NET_ADMIN \
    --register=no --keep-unit --console=passive --link-journal=no --resolv-conf=off --timezone=off &
  echo $! >nspawn.pid
  status=0
  wait $! || status=$?
done
