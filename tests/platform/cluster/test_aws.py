"""The unmodified cluster.yaml and CloudFormation stack, run through Ray's AWS provider against moto."""

import re
from pathlib import Path

import pytest

import detlab
from detlab.config.files import read_yaml
from detlab.errors import UsageError
from detlab.runtime.resources import Allocation, Node, add_autoscaler_nodes, allocate_resources

pytestmark = pytest.mark.slow
PROJECT_ROOT = Path(__file__).parents[3]


@pytest.fixture
def aws(tmp_path, monkeypatch):
    import boto3
    from moto import mock_aws

    monkeypatch.chdir(PROJECT_ROOT)
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes a key there
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with mock_aws():
        session = boto3.Session(region_name="us-west-2")
        template = Path("examples/aws-stack.yaml").read_text()
        stacks = session.client("cloudformation")
        stacks.create_stack(StackName="detlab", TemplateBody=template, Capabilities=["CAPABILITY_IAM"])
        yield session


def test_aws_provider_launches_the_configured_instances(aws):
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
    from ray.autoscaler.sdk import bootstrap_config

    config = bootstrap_config(read_yaml(Path("cluster.yaml")), no_config_cache=True)
    assert allocate_resources(add_autoscaler_nodes([Node(0, 0)], config), 8) == Allocation(1, 8, 4, 1)
    provider, ec2 = AWSNodeProvider(config["provider"], "detlab"), aws.resource("ec2")
    launched = {}
    for name, node_type in config["available_node_types"].items():
        tags = {"ray-node-type": name, "ray-launch-config": name}
        (launched[name],) = map(ec2.Instance, provider.create_node(node_type["node_config"], tags, 1))
    assert {
        name: (node.instance_type, node.instance_lifecycle, node.iam_instance_profile["Arn"].rpartition("/")[2])
        for name, node in launched.items()
    } == {"head": ("m6i.2xlarge", None, "detlab-head"), "gpu": ("g6e.2xlarge", "spot", "detlab-worker")}

    (group,) = {entry["GroupId"] for node in launched.values() for entry in node.security_groups}
    rules = ec2.SecurityGroup(group).ip_permissions
    assert [(rule["FromPort"], rule["ToPort"]) for rule in rules if rule["IpRanges"]] == [(22, 22)]
    assert [rule["IpProtocol"] for rule in rules if rule["UserIdGroupPairs"]] == ["-1"]


def test_stack_grants_head_and_workers_access_to_the_configured_bucket(aws):
    account, iam = aws.client("sts").get_caller_identity()["Account"], aws.client("iam")
    bucket = re.search(r"DETLAB_STORAGE=s3://([^/]+)", Path("cluster.yaml").read_text())[1].replace("$account", account)
    assert [entry["Name"] for entry in aws.client("s3").list_buckets()["Buckets"]] == [bucket]
    for profile in ("detlab-head", "detlab-worker"):
        (role,) = iam.get_instance_profile(InstanceProfileName=profile)["InstanceProfile"]["Roles"]
        (policy,) = iam.list_attached_role_policies(RoleName=role["RoleName"])["AttachedPolicies"]
        document = iam.get_policy_version(PolicyArn=policy["PolicyArn"], VersionId="v1")["PolicyVersion"]["Document"]
        permissions = {(action, entry["Resource"]) for entry in document["Statement"] for action in entry["Action"]}
        object_permissions = {(f"s3:{verb}Object", f"arn:aws:s3:::{bucket}/*") for verb in ("Get", "Put", "Delete")}
        assert permissions >= object_permissions | {("s3:ListBucket", f"arn:aws:s3:::{bucket}")}


def test_jobs_list_on_stopped_cluster_creates_no_resources(aws):
    with pytest.raises(UsageError, match=r"is not running\. `ray up cluster\.yaml` starts it"):
        detlab.jobs.list()
    assert aws.client("ec2").describe_key_pairs()["KeyPairs"] == []
