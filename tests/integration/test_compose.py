"""docker-compose.yml, as parsed by `docker compose config`, which needs no Docker engine."""

import json
import os
import shutil
import subprocess

import pytest

from helpers.service_processes import REPOSITORY_ROOT

pytestmark = pytest.mark.slow
REQUIRED = {"POSTGRES_PASSWORD": "a", "REDIS_PASSWORD": "b", "PURGELINE_WORKSPACE": "/study", "PURGELINE_USER": "1:1"}


@pytest.fixture(scope="module")
def compose_config():
    installed = [candidate for candidate in (["docker", "compose"], ["docker-compose"]) if shutil.which(candidate[0])]
    if not (
        working := [
            candidate
            for candidate in installed
            if subprocess.run([*candidate, "version"], capture_output=True).returncode == 0
        ]
    ):
        pytest.skip("Docker Compose is not installed")

    def run_config_command(variables, *options):
        inherited_variables = {name: value for name, value in os.environ.items() if name not in REQUIRED}
        command = [*working[0], "--env-file", os.devnull, *options, "config", "--format", "json"]
        return subprocess.run(
            command, cwd=REPOSITORY_ROOT, env=inherited_variables | variables, capture_output=True, text=True
        )

    return run_config_command


def test_every_service_has_a_health_check_and_listens_on_loopback(compose_config):
    services = json.loads(compose_config(REQUIRED, "--profile", "gpu").stdout)["services"]
    default_services = {"postgres", "redis", "mlflow", "webserver", "daemon", "worker", "explorer"}
    assert (
        set(json.loads(compose_config(REQUIRED).stdout)["services"])
        == default_services
        == set(services) - {"gpu-worker"}
    )
    assert all(service["healthcheck"]["test"] and service["volumes"] for service in services.values())
    ports = [(port["host_ip"], port["published"]) for service in services.values() for port in service.get("ports", [])]
    assert sorted(ports) == [("127.0.0.1", port) for port in ("3000", "5050", "8050")]
    assert services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert not services["explorer"].get("environment")


@pytest.mark.parametrize("missing", REQUIRED)
def test_a_missing_required_variable_is_an_error(compose_config, missing):
    process = compose_config({name: value for name, value in REQUIRED.items() if name != missing})
    assert process.returncode
    assert missing in process.stderr
