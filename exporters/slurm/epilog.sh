#!/bin/sh
# A Slurm epilog that puts back GPU caps and clocks after a job in which greentrain was killed.
# Install it as slurm.conf's Epilog, or call it from yours. See docs/guides/power-caps.md.
#
# `greentrain restore` runs as the job's user, never with root's rights on that user's behalf:
# a lease is a file that its user can write, and it may name a command.

# Slurm gives an epilog almost no environment, so set these here if the defaults do not fit.
: "${GREENTRAIN:=greentrain}"
: "${GREENTRAIN_LEASE_DIR:=/tmp}"
PATH="${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
export PATH GREENTRAIN_LEASE_DIR

# Most jobs leave nothing, and should not pay for starting Python.
set -- "$GREENTRAIN_LEASE_DIR/greentrain-leases-$SLURM_JOB_UID"/*.lease
[ -e "$1" ] || exit 0

set -- timeout 90 "$GREENTRAIN" restore
[ "$SLURM_JOB_UID" = "$(id -u)" ] || set -- runuser -u "$SLURM_JOB_USER" -- "$@"
cd / && "$@" || logger -t greentrain "job $SLURM_JOB_ID may have left a GPU changed"

# Any other status would drain the node.
exit 0
