#!/usr/bin/env bash
# A disposable single-node SLURM cluster for tests (Debian, root, no systemd or cgroups).
#
#   apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2 \
#     slurmdbd mariadb-server
#   conf=$(tests/slurm/local-cluster.sh up DIR) && eval "$conf"   # exports SLURM_CONF
#   GAPSCOPE_TEST_SLURM=1 pytest tests/slurm
#   tests/slurm/local-cluster.sh down DIR                         # cancels jobs, keeps logs
#
# The node claims 16 CPUs, 256 GiB and 4 GPUs, and enforces none. It listens on loopback.
# Arrays hold 21 jobs. The partition `urgent` preempts `main`, and `graceful` after a grace time.
# The account `limited` has MaxSubmitJobs=8, the QOS `two` allows a user two jobs, and the default
# account has no limit.
set -euo pipefail

die() { echo "local-cluster: $*" >&2; exit 1; }
# A pid is ours only while its stderr is our log, so a stale pid file never hits a stranger.
alive() { [[ -s $dir/$1.pid && /proc/$(<"$dir/$1.pid")/fd/2 -ef $dir/$1.log ]]; }
dead() { ! alive "$1"; }
start() { setsid "$@" </dev/null >"$dir/$1.log" 2>&1 9>&- & echo $! >"$dir/$1.pid"; }
# retry SECONDS COMMAND...
retry() { local end=$((SECONDS + $1)); until "${@:2}" &>/dev/null; do ((SECONDS < end)) || return 1; sleep 0.2; done; }
await() { retry 60 "${@:2}" || { tail -n 20 "$dir/$1.log" >&2; die "$1 did not come up"; }; }
listening() { [[ $(ss -Hltn "sport = :$1") ]]; }
account() { sacctmgr --immediate --quiet "$@" >&2; }
node_idle() { [[ $(sinfo -h -p main -o %t) == idle ]]; }
no_jobs() { local jobs; jobs=$(timeout 5 squeue -h) && [[ -z $jobs ]]; }

configure() {
  local gpu port=$((20000 + RANDOM % 3000 * 4))
  while listening $port || listening $((port + 1)) || listening $((port + 2)); do port=$((port + 4)); done
  ctld_port=$port dbd_port=$((port + 2))
  rm -rf "$state"
  mkdir -p "$state"/{ctld,spool}
  # SLURM sets CUDA_VISIBLE_DEVICES only for GPUs that are device files.
  for gpu in "$state"/gpu{0..3}; do ln -s /dev/null "$gpu"; done
  echo "Name=gpu File=$state/gpu[0-3]" >"$dir/gres.conf"
  # No cgroup is used, but slurmd always loads a plugin and the v2 one wants systemd.
  echo "CgroupPlugin=cgroup/v1" >"$dir/cgroup.conf"
  # No*InAddrAny: bind the host name's address only.
  printf '%s\n' ClusterName=local "SlurmctldHost=localhost($addr)" SlurmUser=root \
    "SlurmctldPort=$port" "SlurmdPort=$((port + 1))" CommunicationParameters=NoCtldInAddrAny,NoInAddrAny \
    AuthType=auth/munge "AuthInfo=socket=$state/munge.sock" \
    "StateSaveLocation=$state/ctld" "SlurmdSpoolDir=$state/spool" \
    "SlurmctldPidFile=$state/slurmctld.pid" "SlurmdPidFile=$state/slurmd.pid" \
    ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none MailProg=/bin/true \
    SelectType=select/cons_tres SelectTypeParameters=CR_CPU_Memory DefMemPerCPU=1024 GresTypes=gpu \
    SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0,bf_interval=1 \
    PreemptType=preempt/partition_prio PreemptMode=REQUEUE KillWait=10 \
    MaxArraySize=21 ReturnToService=2 SlurmdParameters=config_overrides \
    "NodeName=node1 NodeAddr=$addr CPUs=16 RealMemory=262144 Gres=gpu:4" \
    "PartitionName=main Nodes=node1 PriorityTier=1 Default=YES" \
    "PartitionName=graceful Nodes=node1 PriorityTier=1 GraceTime=600" \
    "PartitionName=urgent Nodes=node1 PriorityTier=2 PreemptMode=OFF" \
    AccountingStorageType=accounting_storage/slurmdbd "AccountingStorageHost=$addr" \
    "AccountingStoragePort=$dbd_port" "AccountingStoragePass=$state/munge.sock" \
    AccountingStorageEnforce=limits,qos >"$SLURM_CONF"
  printf '%s\n' DbdHost=localhost "DbdPort=$dbd_port" CommunicationParameters=NoInAddrAny SlurmUser=root \
    AuthType=auth/munge "AuthInfo=socket=$state/munge.sock" "PidFile=$state/slurmdbd.pid" \
    StorageType=accounting_storage/mysql StorageHost=localhost StorageUser=root >"$dir/slurmdbd.conf"
  chmod 600 "$dir/slurmdbd.conf"
}

launch() {
  mungekey --create --keyfile="$state/munge.key"
  # --force: accept a DIR that other users cannot enter.
  start munged --foreground --force --key-file="$state/munge.key" --socket="$state/munge.sock" \
    --pid-file="$state/munged.pid" --seed-file="$state/munged.seed"
  await munged munge --no-input --socket="$state/munge.sock"
  local db=(--no-defaults --user=root --datadir="$state/db" --innodb-flush-log-at-trx-commit=0)
  mariadb-install-db "${db[@]}" --skip-test-db &>"$dir/mariadbd.log" || die "see $dir/mariadbd.log"
  start mariadbd "${db[@]}" --skip-networking --socket="$state/db.sock"
  await mariadbd mariadb-admin --no-defaults --socket="$state/db.sock" ping
  MYSQL_UNIX_PORT=$state/db.sock start slurmdbd -D
  await slurmdbd listening "$dbd_port"
  account add cluster local
  account add qos two MaxSubmitJobsPerUser=2
  account add account limited
  account add user root Account=limited MaxSubmitJobs=8 QOS=normal,two DefaultQOS=normal
  start slurmctld -D
  await slurmctld listening "$ctld_port"
  start slurmd -D -N node1
  await slurmd node_idle
}

down() {
  if alive slurmctld; then
    timeout 10 squeue -h -o %F | sort -u | xargs -r timeout 10 scancel --quiet >&2 || true
    retry 30 no_jobs || echo "local-cluster: some jobs may have outlived the cluster" >&2
  fi
  local name
  for name in slurmd slurmctld slurmdbd mariadbd munged; do
    if alive $name; then kill "$(<"$dir/$name.pid")" || true; fi
    retry 20 dead $name || kill -KILL "$(<"$dir/$name.pid")" || true
    rm -f "$dir/$name.pid"
  done
}

up() {
  if alive munged && alive mariadbd && alive slurmdbd && alive slurmctld && alive slurmd; then
    return
  fi
  down # whatever a crashed run left behind
  trap down EXIT
  configure
  launch
  trap - EXIT
}

[[ $# == 2 && $1 =~ ^(up|down)$ ]] || die "usage: $0 up DIR | down DIR"
((EUID == 0)) || die "must run as root"
dir=$(realpath -m -- "$2")
state=$dir/state marker=$dir/.local-cluster
export SLURM_CONF=$dir/slurm.conf PATH=$PATH:/usr/sbin:/sbin
unset "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SINFO_@}" SLURM_CLUSTERS

if [[ $1 == up ]]; then
  [[ $dir =~ ^[[:alnum:]/._+-]{2,80}$ ]] || die "DIR must be at most 80 characters of A-Z a-z 0-9 / . _ + -"
  [[ -e $marker || ! -e $dir || -z $(ls -A "$dir") ]] || die "$dir is not empty and is not a cluster directory"
  missing=
  for need in slurmctld:slurmctld slurmd:slurmd sbatch:slurm-client munged:munge ss:iproute2 \
    slurmdbd:slurmdbd mariadb-install-db:mariadb-server; do
    command -v "${need%:*}" >/dev/null || missing+=" ${need#*:}"
  done
  [[ -z $missing ]] || die "missing packages: apt-get install --no-install-recommends$missing"
  # SLURM binds the address of the host name. If that is not loopback, rename the host for the daemons only.
  addr=$(getent ahostsv4 "$(uname -n)" | awk 'NR == 1 { print $1 }') || true
  if [[ $addr != 127.* ]]; then
    if [[ $(uname -n) == localhost ]] || ! unshare --uts true; then die "the host name must resolve to 127.x.x.x"; fi
    exec unshare --uts bash -c 'hostname localhost && exec bash "$@"' _ "$0" "$@"
  fi
  mkdir -p "$dir"
elif [[ ! -e $marker ]]; then
  exit 0
fi
exec 9>"$marker" && flock 9 # one up or down at a time
"$1"
[[ $1 == down ]] || echo "export SLURM_CONF=$SLURM_CONF"
