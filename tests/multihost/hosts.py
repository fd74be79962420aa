"""Hosts simulated with namespaces. Each has a separate network, process tree and disk; other files are read-only."""

import shutil
import subprocess
import uuid
from pathlib import Path

import psutil

BRIDGE, GATEWAY = "switch", "198.51.100.1"  # a documentation range (RFC 5737), as for the hosts' public addresses
HOME, SHARED = "/mnt", "/srv"
NAMESPACES = ["--net", "--pid", "--mount", "--uts", "--ipc"]
BOOT_SCRIPT = """
hostname "$1"
mount --bind "$2/passwd" /etc/passwd
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/home" /mnt
mount --bind "$3" /srv
mount --bind "$2/tmp" /tmp
mount -t tmpfs none /dev/shm
mount -t tmpfs none /run
mkdir /run/sshd
mount -o remount,bind,ro /
echo ready
read -r _
"""


def run_command(*command):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True).stdout


def create_network():
    run_command("ip", "link", "set", "lo", "up")
    run_command("ip", "link", "add", "name", BRIDGE, "up", "type", "bridge")
    run_command("ip", "address", "add", f"{GATEWAY}/24", "dev", BRIDGE)


class Host:
    """A simulated host. `addresses` have prefix lengths, and `name` resolves to the first. `disk` outlives the host.

    The directory `shared` is mounted at `SHARED`.
    """

    def __init__(self, name, disk, addresses, environment, shared=None):
        self.disk, self.home, self.environment = disk, disk / "home", environment | {"HOME": HOME}
        for directory in (self.home / ".ssh", disk / "tmp", shared := shared or disk / "srv"):
            directory.mkdir(parents=True, exist_ok=True)
        (self.home / ".bashrc").touch()
        (disk / "passwd").write_text(f"ubuntu:*:0:0::{HOME}:/bin/bash\n{Path('/etc/passwd').read_text()}")
        (disk / "hosts").write_text(f"127.0.0.1 localhost\n{addresses[0].partition('/')[0]} {name}\n")
        unshare = ["unshare", *NAMESPACES, "--mount-proc", "--kill-child"]
        boot = [*unshare, "bash", "-ec", BOOT_SCRIPT, "-", name, disk, shared]
        self.unshare_process = subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.unshare_process.stdout.readline() == b"ready\n"
        (self.init_process,) = psutil.Process(self.unshare_process.pid).children()

        veth_name = f"v{uuid.uuid4().hex[:8]}"
        peer = ["peer", "name", "eth0", "netns", self.unshare_process.pid]
        run_command("ip", "link", "add", "name", veth_name, "type", "veth", *peer)
        run_command("ip", "link", "set", veth_name, "master", BRIDGE, "up")
        for address in addresses:
            run_command(*self.wrap_command("ip", "address", "add", address, "dev", "eth0"))
        for interface in ("lo", "eth0"):
            run_command(*self.wrap_command("ip", "link", "set", interface, "up"))

    def wrap_command(self, *command):
        """Return the argv that runs `command` on this host, in its home directory."""
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        target = ["nsenter", "--target", str(self.init_process.pid), *NAMESPACES]
        return [*target, "env", "--ignore-environment", f"--chdir={HOME}", *variables, *map(str, command)]

    def serve_ssh(self, public_key):
        directory = self.home / ".ssh"
        (directory / "authorized_keys").write_text(public_key)
        if not (directory / "host_key").exists():
            run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / "host_key")
        variables = " ".join(f"{name}={value}" for name, value in self.environment.items())
        (directory / "server").write_text(f"HostKey {HOME}/.ssh/host_key\nStrictModes no\nSetEnv {variables}\n")
        run_command(*self.wrap_command(shutil.which("sshd"), "-f", ".ssh/server", "-E", f"{HOME}/sshd.log"))

    def power_off(self):
        self.unshare_process.communicate(b"\n")  # the init process exits, and the kernel kills all others
