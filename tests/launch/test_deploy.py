"""The image gets the packages that are tested here, and its pod a place for weights. Neither is built or run."""

import re
import subprocess
import sys
import tomllib
from importlib import metadata

import yaml
from packaging.requirements import Requirement

from tests.support.server import ROOT

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def image_requirements():
    """Runs the Dockerfile's own program that lists them."""
    program = re.search(r'RUN python3 -c "(.*)" > ', DOCKERFILE)[1].replace("/src", str(ROOT))
    return subprocess.check_output([sys.executable, "-c", program], text=True, timeout=30).splitlines()


def test_the_image_has_the_extras_that_one_host_serves_with():
    extras = PROJECT["optional-dependencies"]
    for extra in extras.keys() - {"all", "bench", "dev", "cluster", "mooncake"}:
        assert set(extras[extra]) <= set(image_requirements()), extra


def test_the_image_pins_each_of_its_requirements_to_the_version_that_is_tested():
    assert "-c /src/deploy/constraints.txt" in DOCKERFILE
    text = (ROOT / "constraints.txt").read_text() + (ROOT / "deploy/constraints.txt").read_text()
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", text, re.M))
    names = [Requirement(line).name for line in image_requirements()]
    assert {name: pins.get(name) for name in names} == {name: metadata.version(name).split("+")[0] for name in names}


def test_the_pod_keeps_its_weights_on_a_volume_and_can_have_a_token():
    deployment, claim, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {variable["name"]: variable for variable in container["env"]}
    home = variables["HF_HOME"]["value"]
    (mount,) = [mount for mount in container["volumeMounts"] if home.startswith(mount["mountPath"])]
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == mount["name"]]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert variables["XDG_DATA_HOME"]["value"].startswith(mount["mountPath"])  # for the stored voices
    assert variables["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["optional"]
