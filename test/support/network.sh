#!/usr/bin/env bash
# Runs a shell script on a private network of machines host0, host1 and so on. Nothing can leave it, or outlive it.
#
#   network.sh COUNT SCRIPT [ARGUMENT...]      In the script, `$ON HOST COMMAND...` runs a command on a machine.
#
# Like real machines, each has a container bridge that leads nowhere, and takes its own name for a loopback address.
set -euo pipefail

if [[ $1 == --shell ]]; then # the remote shell of MPI's launchers
  [[ $2 != -x ]] || shift
  exec "$0" --on "$2" sh -c "${*:3}"
elif [[ $1 == --on ]]; then
  exec ip netns exec "$2" unshare --uts sh -c 'hostname $0; mount --bind /run/netns/.$0 /etc/hosts; exec "$@"' "${@:2}"
elif [[ $1 != --inside ]]; then
  exec unshare --net --mount --pid --fork --mount-proc --kill-child "$0" --inside "$@"
fi

mkdir -p /run/netns
mount -t tmpfs none /run/netns
ip link set lo up
ip link add name switch type bridge
ip link set switch up
last=$(($2 - 1))
for i in $(seq 0 $last); do
  ip netns add "host$i"
  ip -n "host$i" link add name docker0 type veth peer name container
  ip link add name "port$i" type veth peer name eth0 netns "host$i"
  ip link set "port$i" master switch up
  ip -n "host$i" addr add 172.17.0.1/16 dev docker0
  ip -n "host$i" addr add "10.77.0.$((i + 1))/24" dev eth0
  for interface in lo docker0 container eth0; do
    [[ $interface == lo ]] || ip -n "host$i" link set $interface addrgenmode none
    ip -n "host$i" link set $interface up
  done
  for j in $(seq 0 $last); do
    if [[ $i == "$j" ]]; then echo "127.0.0.1 localhost"$'\n'"127.0.1.1 host$j"; else echo "10.77.0.$((j + 1)) host$j"; fi
  done >"/run/netns/.host$i"
done
# The kernel takes up to a second to notice that a link has come up.
for i in $(seq 0 $last); do
  while ip -n "host$i" -brief link | grep -v ^lo | grep -qv ' UP '; do sleep 0.05; done
done

export ON="$0 --on" REMOTE_SHELL="$0 --shell"
bash -c "$3" bash "${@:4}"
