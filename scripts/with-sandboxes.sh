#!/usr/bin/env bash
# Runs a command with a QEMU guest and a private podman service, for the tests and the benchmark of the slower sandboxes.
#
#     scripts/with-sandboxes.sh .venv/bin/pytest -m slow_sandbox
#
# It needs root, the `docker` client, and: apt install podman runc qemu-system-x86. No image is pulled.
set -euo pipefail
MORROW_TEST_GUEST="$(realpath -m "${MORROW_TEST_GUEST:-/var/tmp/morrow-guest}")"
export MORROW_TEST_GUEST
builder="$(dirname "$0")/build-guest.sh"
[[ "$MORROW_TEST_GUEST/root.ext4" -nt "$builder" ]] || "$builder" "$MORROW_TEST_GUEST"

work="$(mktemp -d)"
cat >"$work/containers.conf" <<CONF
[containers]
cgroups = "no-conmon"
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[network]
network_config_dir = "$work/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
exit_command_delay = 0
runtime = "runc"
tmp_dir = "$work/tmp"
CONF
export CONTAINERS_CONF="$work/containers.conf"
# conmon leaves a file in its working folder when a container runs out of memory.
podman=(env --chdir "$work" podman --root "$work/root" --runroot "$work/run" --storage-driver overlay)
"${podman[@]}" import --quiet "$MORROW_TEST_GUEST/root.tar" localhost/morrow-test >/dev/null
"${podman[@]}" system service --time 0 "unix://$work/socket" 2>"$work/log" &
service=$!
finish() {
    "${podman[@]}" rm --all --force --time 0 >/dev/null || true
    kill "$service"
    wait "$service" || true
    umount "$work/root/overlay" 2>/dev/null || true
    rm -rf "$work"
}
trap finish EXIT
until [[ -S "$work/socket" ]]; do kill -0 "$service" && sleep 0.1 || { cat "$work/log" >&2; exit 1; }; done

export MORROW_TEST_DOCKER_HOST="unix://$work/socket" MORROW_TEST_DOCKER_IMAGE=localhost/morrow-test
# A relative parent keeps the containers inside this process's own cgroup, and under its limits.
export MORROW_TEST_DOCKER_ARGS=--cgroup-parent=morrow-test
"$@"
