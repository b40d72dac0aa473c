#!/usr/bin/env bash
# Runs a command on a real Slurm of two nodes, n1 and n2, that has only a private loopback. Nothing can outlive it.
#
#   slurm.sh COMMAND...      It needs root.
#
# BUNCCL_TEST_SLURM names a folder in which Debian's packages were unpacked, unless they are installed.
set -euo pipefail

[[ $1 == --inside ]] || exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc "$0" --inside "$@"
shift

ip link set lo up
ip addr add 127.0.0.2/8 dev lo # getaddrinfo(AI_ADDRCONFIG) does not count 127.0.0.1
hostname n1
[[ -z ${BUNCCL_TEST_SLURM:-} ]] || mount -t overlay overlay -o "lowerdir=$BUNCCL_TEST_SLURM/usr:/usr" /usr
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/cluster/{state,{spool,tmp}-n{1,2}}
echo "127.0.0.1 localhost n1 n2" >/run/cluster/hosts
mount --bind /run/cluster/hosts /etc/hosts
# The nodes could share memory, and would then be one machine.
printf '#!/bin/sh\necho "export BUNCCL_HOSTID=$SLURMD_NODENAME"\n' >/run/cluster/task-prolog
chmod +x /run/cluster/task-prolog
SLURM_CONF=$(dirname "$(readlink -f "$0")")/slurm.conf
# Open MPI leaves loopback out by default.
export SLURM_CONF OMPI_MCA_btl_tcp_if_include=lo PATH=$PATH:/usr/sbin

pushd /run/cluster >/dev/null
(umask 077 && head -c 128 /dev/urandom >munge.key)
munged -F -S "$PWD/munge.sock" --key-file "$PWD/munge.key" --pid-file "$PWD/munged.pid" --seed-file "$PWD/munge.seed" &>munged.err &
until [[ -S munge.sock || $SECONDS -gt 30 ]]; do sleep 0.05; done
slurmctld -D -c &>slurmctld.err &
for node in n1 n2; do
  unshare --uts sh -c 'hostname $0; exec slurmd -D -N $0' $node &>$node.err &
done
until [[ $(timeout 5 sinfo -h -t idle -o '%D %t' 2>/dev/null) == "2 idle" ]]; do
  ((SECONDS < 60)) || { tail -n 5 ./*.err >&2 && exit 99; }
  sleep 0.1
done
popd >/dev/null
# The daemons end with this shell, which is the first process of their namespace.
"$@"
