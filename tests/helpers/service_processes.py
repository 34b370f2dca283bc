"""Helpers that run real services and a mock webhook as local processes, on free loopback ports."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import psutil
import yaml

from helpers.builders import configure_workspace

REPOSITORY_ROOT = Path(__file__).parents[2]
COMPOSE_SERVICES = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]
# In seconds. Only a failing test waits this long.
TIMEOUT_SECONDS = 900
# Each load of the plugin is logged in `mine.py.loads`. The first process to fit `sticky` writes its pid to the file
# `stuck`, and sleeps until it is killed.
PLUGIN_SOURCE = """
import os, pathlib, time

with open(__file__ + ".loads", "a") as loads:
    print(os.getpid(), file=loads)

@purgeline.model("plain")
class Plain(purgeline.ArrayModel):
    def fit(self, fit, stop):
        self.state = {"table": np.nanquantile(fit.target, self.task.levels, axis=0).T}

    def predict(self, inputs):
        return purgeline.Forecast(quantiles=np.tile(self.state["table"], (len(inputs), 1, 1)))

@purgeline.model("sticky")
class Sticky(Plain):
    def fit(self, fit, stop):
        here = pathlib.Path(__file__).parent
        try:
            (here / "armed").unlink()
        except FileNotFoundError:
            return super().fit(fit, stop)
        (here / "pid").write_text(str(os.getpid()))
        (here / "pid").rename(here / "stuck")
        time.sleep(3600)

@purgeline.model("accelerated")
class Accelerated(Plain):
    on_device = True
"""


def update_config(root, **settings):
    """Merge the top-level `settings` into the workspace's purgeline.yaml, and return the workspace."""
    return configure_workspace(root, **yaml.safe_load((root / "purgeline.yaml").read_text()) | settings)


def wait_until(condition, *processes):
    """Poll `condition()` and return its first truthy value. Fail on timeout, or if one of `processes` exits."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        for process in processes:
            assert process.poll() is None, process.log.read_text()
        assert time.monotonic() < deadline, "\n".join(process.log.read_text()[-3000:] for process in processes)
        time.sleep(0.5)
    return value


def allocate_free_ports(*names):
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


@contextmanager
def start_process(command, log_path, **options):
    """Run `command` with its output in `log_path`, and kill it on exit."""
    with log_path.open("ab") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
            **options,
        )
    process.log = log_path
    try:
        yield process
    finally:
        kill_process_tree(process)


def kill_process_tree(process):
    """Send SIGKILL to `process` and all its descendants."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def build_purgeline_command(*arguments):
    return [sys.executable, "-m", "purgeline", *arguments]


def adapt_compose_command(arguments, ports):
    """Return the Compose command `arguments`, rewritten to use the loopback address and `ports`."""
    replacements = {
        "0.0.0.0": "127.0.0.1",
        "3000": ports["dagster"],
        "5050": ports["mlflow"],
        "8050": ports["explorer"],
    }
    return build_purgeline_command(*(str(replacements.get(argument, argument)) for argument in arguments))


@contextmanager
def run_postgres(port, password):
    """Run PostgreSQL with the user and database `purgeline`, and yield a function that returns a dump.

    It uses a separate temporary directory, because it cannot run as root or enter pytest's directories.
    """
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "PostgreSQL is not installed"
    bin_directory = Path(initdb).resolve().parent
    owner = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "password").write_text(password)
        for path in (directory, directory / "password") if owner else ():
            shutil.chown(path, owner["user"])
        options = ["--username=purgeline", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"]
        subprocess.run(
            [bin_directory / "initdb", "data", *options], cwd=directory, check=True, capture_output=True, **owner
        )
        server_command = [bin_directory / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        client_arguments = ["-h", "127.0.0.1", "-p", str(port), "-U", "purgeline"]
        environment = os.environ | {"PGPASSWORD": password}
        with start_process(server_command, directory / "log", cwd=directory, **owner) as process:
            wait_until(
                lambda: subprocess.run([bin_directory / "pg_isready", "-q", *client_arguments]).returncode == 0, process
            )
            subprocess.run([bin_directory / "createdb", *client_arguments, "purgeline"], env=environment, check=True)
            try:
                yield lambda: subprocess.check_output(
                    [bin_directory / "pg_dump", *client_arguments, "purgeline"], env=environment, text=True
                )
            finally:
                process.send_signal(signal.SIGQUIT)
                process.wait(TIMEOUT_SECONDS)


@contextmanager
def run_redis(port, password, directory):
    """Run Redis with the command from docker-compose.yml."""
    assert shutil.which("redis-server"), "Redis is not installed"
    *shell, script = COMPOSE_SERVICES["redis"]["command"]
    script = script.replace("$$", "$").replace("appendonly", f"bind 127.0.0.1\nport {port}\nappendonly")
    environment = os.environ | {"REDISCLI_AUTH": password}
    with start_process([*shell, script], directory / "redis.log", cwd=directory, env=environment) as process:
        ping = ["redis-cli", "-h", "127.0.0.1", "-p", str(port), "ping"]
        wait_until(lambda: b"PONG" in subprocess.run(ping, env=environment, capture_output=True).stdout, process)
        yield


@contextmanager
def serve_mock_webhook(*statuses):
    """Yield a server that responds with `statuses`, then 200. It has `url`, and `calls` of (path, headers, body)."""
    statuses = list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.calls.append((self.path, self.headers, body))
            self.send_response(statuses.pop(0) if statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
