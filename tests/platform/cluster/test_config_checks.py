import re
import shutil
from pathlib import Path

import pytest
import yaml

import detlab
from detlab.errors import UsageError
from detlab.runtime.session import LOCAL_RAY_ENVIRONMENT
from detlab.tracking.store import NO_TELEMETRY_ENVIRONMENT
from tests.platform.runs import run_cli
from tests.platform.services import OFFLINE_DASHBOARD_ENVIRONMENT

PROJECT_ROOT = Path(__file__).parents[3]
SHIPPED_CONFIG = (PROJECT_ROOT / "cluster.yaml").read_text()
INGRESS_TEMPLATE = "  security_group: {{GroupName: g, IpPermissions: [{{{}, IpRanges: [{{CidrIp: {}}}]}}]}}\n  region:"


@pytest.fixture
def write_modified_config(tmp_path, monkeypatch):
    monkeypatch.chdir(PROJECT_ROOT)

    def write_config(old, new):
        assert old in SHIPPED_CONFIG
        (file := tmp_path / "cluster.yaml").write_text(SHIPPED_CONFIG.replace(old, str(new)))
        return file

    return write_config


def test_shipped_config_has_no_findings():
    result = run_cli("cluster", "check", cwd=PROJECT_ROOT)
    assert (result.returncode, result.stdout, result.stderr) == (0, "No errors.\n", "")


def test_shipped_config_disables_telemetry_like_a_local_run():
    exported = dict(re.findall(r"(\w+)=(\S*)", "\n".join(yaml.safe_load(SHIPPED_CONFIG)["setup_commands"])))
    worker_pool = {name: value for name, value in LOCAL_RAY_ENVIRONMENT.items() if re.search("idle|prestart", name)}
    expected = NO_TELEMETRY_ENVIRONMENT | OFFLINE_DASHBOARD_ENVIRONMENT | worker_pool
    assert {name: exported.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("old", "new", "level", "message"),
    [
        ("availability_zone:", "availabilty_zone:", "error", "Did you mean 'availability_zone'?"),
        ("zone: us-west-2a", "zone: us-east-1a", "error", "us-east-1a is not in the region us-west-2"),
        ("min_workers: 0\n    max_workers: 8", "min_workers: 3\n    max_workers: 2", "error", "gpu: min_workers is 3"),
        ("    max_workers: 8", "    max_workers: 64", "warning", "limits it to 8"),
        ('"$HOME/detlab[aws]"', "'ray[default]==2.40.0'", "error", "would install Ray 2.40.0"),
        ("auth:\n", "docker: {image: 'rayproject/ray:2.9.0-gpu', container_name: a}\nauth:\n", "error", "Ray 2.9.0"),
        ("--constraint ~/detlab/constraints.txt", "", "warning", "Ray is not pinned"),
        ("auth_mode: token", "auth_mode: disabled", "error", "Authentication is disabled"),
        ("InstanceMarketOptions", "InstanceMarketOption", "error", "Did you mean 'InstanceMarketOptions'?"),
        ("{MarketType: spot}", "spot", "error", "gpu: Invalid type for parameter InstanceMarketOptions"),
        ("      IamInstanceProfile: {Name: detlab-worker}\n", "", "error", "no permission to use S3"),
        ("      ImageId: *image\n", "", "error", "gpu: node_config requires an ImageId"),
        ("README.md: README.md", "README.md: READ.md", "error", "missing paths: READ.md"),
        (" --autoscaling-config=~/ray_bootstrap_config.yaml", "", "error", "would never start a worker"),
        (" --disable-usage-stats", "", "warning", "Ray sends usage reports"),
        ("DETLAB_STORAGE=", "STORAGE=", "warning", "No command sets DETLAB_STORAGE"),
        (
            "  region:",
            INGRESS_TEMPLATE.format("FromPort: 5000, ToPort: 9000", "0.0.0.0/0"),
            "error",
            "ports 5000 to 9000",
        ),
        ("  region:", INGRESS_TEMPLATE.format("IpProtocol: '-1'", "0.0.0.0/0"), "error", "opens every port"),
    ],
)
def test_check_reports_problems_that_the_schema_allows(write_modified_config, old, new, level, message):
    result = detlab.cluster.check(write_modified_config(old, new))
    assert [(finding.level, message in finding.message) for finding in result.findings] == [(level, True)]
    assert result.usable == (level == "warning")


def test_check_accepts_port_open_to_a_restricted_range(write_modified_config):
    file = write_modified_config("  region:", INGRESS_TEMPLATE.format("FromPort: 5000, ToPort: 5000", "203.0.113.0/24"))
    assert detlab.cluster.check(file).findings == []


def test_check_reports_ray_version_mismatch_in_constraints(write_modified_config, tmp_path):
    (constraints := tmp_path / "constraints.txt").write_text("xarray==2025.1\nray==2.50.1\n")
    (finding,) = detlab.cluster.check(write_modified_config(": constraints.txt", f": {constraints}")).findings
    assert "would install Ray 2.50.1" in finding.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("idle_timeout_minutes", "idle_minutes", "'idle_minutes' was unexpected"),
        ("min_workers: 0", "min_workers: few", "available_node_types: gpu: min_workers: 'few' is not of type"),
        ("head_node_type: head", "head_node_type: boss", "must be one of `available_node_types`"),
        ("min_workers: 0", "min_workers: 9", "smaller than the sum of `min_workers`"),
        ("type: aws", "type: amazon", "amazon"),
        (SHIPPED_CONFIG, "", "'cluster_name' is a required property"),
        (SHIPPED_CONFIG, "a: [", "is not valid YAML"),
    ],
    ids=range(7),
)
def test_check_raises_on_config_that_ray_rejects(write_modified_config, old, new, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        detlab.cluster.check(write_modified_config(old, new))


def test_cli_check_with_error_finding_exits_with_2(tmp_path):
    shutil.copy(PROJECT_ROOT / "cluster.yaml", tmp_path)
    result = run_cli("cluster", "check", "--json", cwd=tmp_path)
    document = yaml.safe_load(result.stdout)
    assert (result.returncode, document["usable"]) == (2, False)
    assert "file_mounts" in document["findings"][0]["message"]
