"""Two machines, as far as one can play them: each has its own paths for everything, and they share an HTTP cache."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from importlib import metadata

import pytest
from graph_text import one_op_graph
from workspaces import LOAD, ONE_TEST, Workspace, copy_of_checkout, layered_environment, site_packages

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx with WebDAV, such as Debian's nginx-light")

NGINX_CONF = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{}}
http {{
    access_log off; client_max_body_size 0;
    client_body_temp_path body; proxy_temp_path body; fastcgi_temp_path body; uwsgi_temp_path body; scgi_temp_path body;
    server {{ listen 127.0.0.1:{port}; root store; dav_methods PUT; create_full_put_path on; }}
}}
"""
BUILD = f"""
tflite_model_test("first", "first.pbtxt", {ONE_TEST})
tflite_model_test("second", "second.pbtxt", {ONE_TEST}, runtimes = {{"locked": "@locked"}})
"""
FIRST = {"//:first_default_conversion", "//:first_reference", "//:first_float_form", "//:first_default"}
TESTS = {"//:first_default", "//:second_default", "//:second_default_locked"}


@pytest.fixture(scope="module")
def cache_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "nginx.conf").write_text(NGINX_CONF.format(port=port))
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as server:
        while not (folder / "nginx.pid").exists():  # Written once it listens.
            assert server.poll() is None, (folder / "error.log").read_text()
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
        server.terminate()


@contextlib.contextmanager
def machine(folder, cache_url, rules):
    with Workspace(folder / "checkout", interpreter=layered_environment(folder / "venv")) as workspace:
        locked = f'tflite_environment(name = "locked", requirements = "//:lock.txt", interpreter = "{sys.executable}")'
        workspace.use_rules(locked, rules=shutil.copytree(rules, folder / "rules"))
        workspace.rc_lines = [f"common --remote_cache={cache_url}"]
        workspace.environment["PATH"] += f":{folder}"
        workspace.write("BUILD", LOAD + BUILD)
        workspace.write("first.pbtxt", one_op_graph("Tanh"))
        workspace.write("second.pbtxt", one_op_graph("Sigmoid"))
        workspace.write("lock.txt", f"numpy=={metadata.version('numpy')}\n")
        yield workspace


def reruns(workspace, pattern="//..."):
    """The conversions, references and tests that had to run."""
    return {label for label in workspace.bazel("test", pattern).succeeded().executed if label.startswith("//:")}


def append(path, text):
    path.write_text(path.read_text() + text)


def test_only_what_changed_runs_again(tmp_path, cache_url):
    shared_rules = copy_of_checkout(tmp_path / "rules")
    with machine(tmp_path / "one", cache_url, shared_rules) as one:
        assert reruns(one) == FIRST | TESTS | {
            "//:second_default_conversion",
            "//:second_reference",
            "//:second_float_form",
        }

    home = tmp_path / "another/path"
    with machine(home, cache_url, shared_rules) as two:
        run = two.bazel("test", "//...").succeeded()
        assert set(run.tests) == TESTS
        assert run.executed == set()

        two.write("first.pbtxt", one_op_graph("Cos"))
        assert reruns(two) == FIRST

        append(two.folder / "lock.txt", f"absl-py=={metadata.version('absl-py')}\n")
        assert reruns(two) == {"//:second_default_locked"}

        append(home / "rules/tflite_testing/_optests/__init__.py", "# Only op tests read this.\n")
        assert reruns(two) == set()

        append(home / "rules/tflite_testing/_modeltest/__init__.py", "# Only tests read this.\n")
        assert reruns(two) == TESTS

        # What `pip install` leaves behind.
        installed = site_packages(home / "venv") / "extra-1.0.dist-info"
        installed.mkdir()
        (installed / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
        (installed / "RECORD").write_text("extra.py,sha256=first,1\n")
        assert reruns(two, "//:first") == FIRST

        # Another build of the same version.
        (installed / "RECORD").write_text("extra.py,sha256=second,1\n")
        assert reruns(two, "//:first") == FIRST
