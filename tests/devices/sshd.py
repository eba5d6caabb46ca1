"""A real sshd on the loopback address, which lets this user in with a key of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import pytest

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
needs_sshd = pytest.mark.skipif(not SSHD, reason="needs sshd, such as Debian's openssh-server")

_CONFIG = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
PidFile {folder}/sshd.pid
PermitRootLogin prohibit-password
StrictModes no
SetEnv HOME={folder}/home TMPDIR={folder}/home
"""


@contextlib.contextmanager
def serving(folder):
    """Gives the words of an ssh command for it. The home and temporary folder there is `folder`/home."""
    (folder / "home").mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "config").write_text(_CONFIG.format(port=port, folder=folder))
    if os.geteuid() == 0:  # As root it confines its children to this folder, which only its service makes.
        os.makedirs("/run/sshd", exist_ok=True)
    with subprocess.Popen([SSHD, "-D", "-f", folder / "config", "-E", folder / "log"]) as server:
        while not (folder / "sshd.pid").exists():  # Written once it listens.
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.05)
        options = ["BatchMode=yes", "StrictHostKeyChecking=no", f"UserKnownHostsFile={folder}/known", "LogLevel=ERROR"]
        try:
            yield [
                "ssh",
                "-F",
                "none",
                "-i",
                f"{folder}/user",
                f"-p{port}",
                *(f"-o{one}" for one in options),
                "127.0.0.1",
            ]
        finally:
            server.terminate()
