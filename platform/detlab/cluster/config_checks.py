"""Offline checks for the cluster config errors that Ray's schema does not detect."""

import difflib
import re
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from detlab.cluster.config import ClusterConfig
from detlab.cluster.findings import ClusterFinding

COMMON_PROVIDER_KEYS = (
    *("type", "use_internal_ips", "use_external_head_ip", "disable_node_updaters", "disable_launch_config_check"),
    *("foreground_node_launch", "worker_liveness_check", "cache_stopped_nodes"),
)
PROVIDER_KEYS = {
    "aws": ("region", "availability_zone", "aws_credentials", "cloudwatch", "key_pair", "security_group"),
    "local": ("head_ip", "external_head_ip", "worker_ips", "coordinator_address"),
}
BOTO3_INSTALL_HINT = "boto3, which `pip install '.[aws]'` installs in detlab's source directory"
RAY_PIN_PATTERN = re.compile(r"(?<![\w-])ray(?:\[[\w, -]*\])?==(\d[\w.]*)|rayproject/ray[\w-]*:(\d+\.\d+\.\d+)")


def validate_config(config: ClusterConfig) -> list[ClusterFinding]:
    checks = [_check_provider_keys, _check_worker_limits, _check_file_mounts, _check_ray_version, _check_start_commands]
    if config["provider"]["type"] == "aws":
        checks += [_check_zones, _check_open_ports, _check_node_configs, _check_launch_parameters]
    return [finding for check in checks for finding in check(config)]


def _check_provider_keys(config: ClusterConfig) -> Iterator[ClusterFinding]:
    provider = config["provider"]
    if provider["type"] not in PROVIDER_KEYS:
        yield ClusterFinding("warning", f"The keys of the provider '{provider['type']}' are not checked.")
        return
    valid_keys = [*COMMON_PROVIDER_KEYS, *PROVIDER_KEYS[provider["type"]]]
    for key in provider:
        if key not in valid_keys:
            suggestion = difflib.get_close_matches(str(key), valid_keys, n=1, cutoff=0)[0]
            yield ClusterFinding(
                "error", f"provider has no key '{key}', and Ray would ignore it. Did you mean '{suggestion}'?"
            )


def _check_worker_limits(config: ClusterConfig) -> Iterator[ClusterFinding]:
    for name, node_type in config["available_node_types"].items():
        min_workers, max_workers = node_type["min_workers"], node_type["max_workers"]
        if not 0 <= min_workers <= max_workers:
            yield ClusterFinding(
                "error", f"{name}: min_workers is {min_workers}. It must be from 0 to max_workers={max_workers}."
            )
        if max_workers > config["max_workers"]:
            limit = f"the top-level max_workers limits it to {config['max_workers']}"
            yield ClusterFinding("warning", f"{name}: max_workers is {max_workers}, but {limit}.")


def _check_file_mounts(config: ClusterConfig) -> Iterator[ClusterFinding]:
    if missing := [str(path) for path in config["file_mounts"].values() if not Path(str(path)).expanduser().exists()]:
        hint = "Ray resolves them against the working directory, not the config's directory."
        yield ClusterFinding("error", f"file_mounts has missing paths: {', '.join(missing)}. {hint}")


def _check_ray_version(config: ClusterConfig) -> Iterator[ClusterFinding]:
    """Check the Ray version pinned by setup commands, the requirements files that they name, and Docker images."""
    commands = [*config["head_setup_commands"], *config["worker_setup_commands"]]
    images = list(config.get("docker", {}).values())
    for node_type in config["available_node_types"].values():
        commands += node_type.get("worker_setup_commands", [])
        images += node_type.get("docker", {}).values()
    text = "\n".join(map(str, commands + images))
    for remote, local in config["file_mounts"].items():
        file = Path(str(local)).expanduser()
        if file.suffix == ".txt" and file.is_file() and Path(remote).name in text:
            text += "\n" + file.read_text(errors="replace")
    local_version, pinned = version("ray"), {package or image for package, image in RAY_PIN_PATTERN.findall(text)}
    if mismatched := sorted(pinned - {local_version}):
        mismatch = f"The nodes would install Ray {mismatched[0]}, but this machine has {local_version}."
        yield ClusterFinding("error", f"{mismatch} Pin ray=={local_version}.")
    if not pinned:
        yield ClusterFinding(
            "warning",
            f"Ray is not pinned, so nodes may install another version. Pin ray=={local_version}.",
        )


def _check_start_commands(config: ClusterConfig) -> Iterator[ClusterFinding]:
    head_commands = " ".join(config["head_setup_commands"] + config["head_start_ray_commands"])
    if config.get("auth_mode") == "disabled" or "RAY_AUTH_MODE=disabled" in head_commands:
        yield ClusterFinding(
            "error", "Authentication is disabled, so anyone with network access can run code. Set auth_mode: token."
        )
    if config["max_workers"] and "--autoscaling-config" not in head_commands:
        hint = "Add --autoscaling-config=~/ray_bootstrap_config.yaml to the head's `ray start`."
        yield ClusterFinding("error", f"The autoscaler would never start a worker. {hint}")
    if "--disable-usage-stats" not in head_commands:  # `ray up` overrides the variable that would do the same
        yield ClusterFinding(
            "warning", "Ray sends usage reports unless the head's `ray start` has --disable-usage-stats."
        )
    if "DETLAB_STORAGE=" not in head_commands:
        yield ClusterFinding(
            "warning", "No command sets DETLAB_STORAGE, so each job needs a --storage that all nodes share."
        )
    if "MLFLOW_TRACKING_URI=" not in head_commands:
        yield ClusterFinding("warning", "No command sets MLFLOW_TRACKING_URI, so `runs --cluster` will find no server.")


def _check_zones(config: ClusterConfig) -> Iterator[ClusterFinding]:
    region, zones = config["provider"].get("region"), config["provider"].get("availability_zone", "")
    if not region:
        yield ClusterFinding("error", "provider requires a region, such as us-west-2.")
    elif invalid_zones := [zone for zone in zones.replace(",", " ").split() if not zone.startswith(region)]:
        yield ClusterFinding("error", f"The availability_zone {invalid_zones[0]} is not in the region {region}.")


def _check_open_ports(config: ClusterConfig) -> Iterator[ClusterFinding]:
    for rule in config["provider"].get("security_group", {}).get("IpPermissions", []):
        ports = (rule.get("FromPort"), rule.get("ToPort")) if isinstance(rule, dict) else (None, None)
        allows_all_ports = None in ports or str(rule.get("IpProtocol")) == "-1"
        if re.search(r"(0\.0\.0\.0|::)/0", str(rule)) and (allows_all_ports or ports != (22, 22)):
            port_range = "every port" if allows_all_ports else "ports {} to {}".format(*ports)
            hint = "MLflow has no authentication. Remove the rule: detlab reaches MLflow and the dashboard over SSH."
            yield ClusterFinding("error", f"security_group opens {port_range} to the internet, and {hint}")


def _check_node_configs(config: ClusterConfig) -> Iterator[ClusterFinding]:
    for name, node_type in config["available_node_types"].items():
        node_config, is_head = node_type["node_config"], name == config["head_node_type"]
        if "LaunchTemplate" in node_config:
            continue
        if "InstanceType" not in node_config:
            yield ClusterFinding("error", f"{name}: node_config requires an InstanceType.")
        if "ImageId" not in node_config:
            yield ClusterFinding(
                "error", f"{name}: node_config requires an ImageId. Ray's default is too old for detlab's PyTorch."
            )
        if "IamInstanceProfile" not in node_config and not is_head:
            yield ClusterFinding(
                "error", f"{name}: without an IamInstanceProfile, these workers have no permission to use S3."
            )
        if "InstanceMarketOptions" in node_config and is_head:
            yield ClusterFinding("warning", f"{name}: the head is a spot instance. Its preemption ends all jobs.")


def _check_launch_parameters(config: ClusterConfig) -> Iterator[ClusterFinding]:
    """Validate `node_config`. Ray passes it to EC2 unchecked, and a worker's only once a job is waiting."""
    if not find_spec("boto3"):
        yield ClusterFinding(
            "warning", f"node_config is not checked, and `ray up` will fail, without {BOTO3_INSTALL_HINT}."
        )
        return
    from botocore.validate import ParamValidator

    shape = _load_run_instances_shape()
    for name, node_type in config["available_node_types"].items():
        # SubnetIds is a key of Ray, not of EC2.
        node_config = {key: value for key, value in node_type["node_config"].items() if key != "SubnetIds"}
        report = ParamValidator().validate(node_config | {"MinCount": 1, "MaxCount": 1}, shape).generate_report()
        for line in report.splitlines():
            cause, _, valid_keys = line.partition(", must be one of: ")
            suggestion = difflib.get_close_matches(cause.rpartition(" ")[2].strip('"'), valid_keys.split(", "), n=1)
            hint = f" Did you mean '{suggestion[0]}'?" if suggestion else ""
            yield ClusterFinding("error", f"{name}: {cause.replace(' in input', ' in node_config')}.{hint}")


@cache
def _load_run_instances_shape() -> Any:
    from botocore.session import Session

    return Session().get_service_model("ec2").operation_model("RunInstances").input_shape
