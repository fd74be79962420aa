"""The AWS workflow, from a laptop that can reach only S3, the AWS API and the head's SSH port."""

import fnmatch
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import boto3
import psutil
import timm
import yaml
from safetensors.torch import save_file

from detlab_pipelines.synthetic import write_shapes
from tests.multihost.cloud import AWS_ENVIRONMENT, BUCKET, SimulatedCloud
from tests.multihost.hosts import GATEWAY, Host, run_command
from tests.multihost.terminal import HOST_ENVIRONMENT, PROJECT_ROOT, clone_project, run_on_host, run_steps
from tests.platform.runs import TINY_CONFIG

STORAGE = f"s3://{BUCKET}/detlab"
TRAIN_ARGUMENTS = ["--data", "../shapes", "--config", "../tiny.yaml"]


def adapt_cluster_config(config):
    """Return the cluster `config` with two small CPU workers, and this Python instead of a new installation."""
    workers = config["available_node_types"]["gpu"]
    workers["node_config"]["InstanceType"], workers["resources"] = "m6i.large", {"CPU": 1}
    workers["max_workers"] = config["max_workers"] = 2
    setup_commands = [command for command in config["setup_commands"] if " install " not in command]
    return config | {"setup_commands": [f"ln -sfn {sys.prefix} ~/venv", *setup_commands]}


class AwsScenario:
    def __init__(self, directory):
        os.environ.update(AWS_ENVIRONMENT)
        self.directory, self.cloud = directory, SimulatedCloud(directory, HOST_ENVIRONMENT)
        self.laptop = Host("laptop", directory / "laptop", ["198.51.100.2/24"], HOST_ENVIRONMENT)
        for rule in ("10 iif lo ipproto tcp dport 22 table main", f"11 to {GATEWAY} table main", "12 iif lo prohibit"):
            run_command(*self.laptop.wrap_command("ip", "rule", "add", "priority", *rule.split()))

    def run(self):
        run_steps(
            self.prepare_laptop_and_account,
            self.start_cluster,
            self.check_cluster_with_two_new_workers,
            self.train_on_two_nodes,
            self.run_search,
            self.compare_from_laptop,
            self.submit_without_token,
            self.terminate_worker_and_stop_job,
            self.shut_down_cluster,
            self.restart_stopped_head,
            self.replace_head,
            self.check_permissions_and_ports,
            self.check_token_is_not_leaked,
        )
        for host in (self.laptop, *self.cloud.hosts.values()):
            host.power_off()

    def run_on_laptop(self, *command, status=0):
        return run_on_host(self.laptop, *command, status=status)

    def run_json(self, *argv):
        return json.loads(self.run_on_laptop("detlab", *argv, "--json").stdout)

    def get_runs(self, *options):
        return {run["name"]: run for run in self.run_json("runs", *(options or ("--cluster", "cluster.yaml")))}

    def wait_for_log(self, job, predicate):
        deadline = time.monotonic() + 600
        while not predicate((job_info := self.run_json("jobs", "logs", job))["log"]):
            assert job_info["exit_status"] is None and time.monotonic() < deadline, job_info["log"]  # noqa: PT018
            time.sleep(10)

    def list_objects(self, prefix=""):
        return {item.key: item for item in boto3.resource("s3").Bucket(BUCKET).objects.filter(Prefix=prefix)}

    def prepare_laptop_and_account(self):
        home, clone = self.laptop.home, clone_project(self.laptop)
        assert self.run_json("cluster", "check")["findings"] == []
        config = adapt_cluster_config(yaml.safe_load((clone / "cluster.yaml").read_text()))
        (clone / "cluster.yaml").write_text(yaml.safe_dump(config))

        write_shapes(home / "shapes", train=64, val=16)
        save_file(timm.create_model(TINY_CONFIG["backbone"]).state_dict(), home / "backbone.safetensors")
        settings = TINY_CONFIG | {"pretrained": "../backbone.safetensors", "frozen_stages": -1, "frozen_norm": False}
        (home / "tiny.yaml").write_text(yaml.safe_dump(settings))
        (home / "space.yaml").write_text("lr: {grid: [0.001, 0.002, 0.004]}")
        template = (PROJECT_ROOT / "examples/aws-stack.yaml").read_text()
        stacks = boto3.client("cloudformation")
        stacks.create_stack(StackName="detlab", TemplateBody=template, Capabilities=["CAPABILITY_IAM"])

    def start_cluster(self):
        self.run_on_laptop("ray", "up", "cluster.yaml", "--yes")
        (head,) = self.cloud.list_instances("head")
        processes = self.cloud.hosts[head.id].init_process.children(recursive=True)
        (dashboard,) = [
            child for child in processes if any(argument.endswith("/dashboard.py") for argument in child.cmdline())
        ]
        assert (dashboard.environ()["RAY_USAGE_STATS_ENABLED"], self.cloud.list_instances("worker")) == ("0", [])

    def check_cluster_with_two_new_workers(self):
        check = self.run_json("cluster", "check", "--cluster", "cluster.yaml", "--workers", 2, "--timeout", 600)
        assert (check["findings"], check["storage"]) == ([], STORAGE)
        nodes = [(node["cpus"], node["storage"], node["mlflow"]) for node in check["nodes"]]
        assert nodes == [(0, "ok", "ok"), (1, "ok", "ok"), (1, "ok", "ok")]
        assert (check["all_reduce"]["workers"], check["all_reduce"]["nodes"]) == (2, 2)

    def train_on_two_nodes(self):
        """Each node fits one worker. The detector, data, config and weights exist only on the laptop."""
        argv = ["center_cell:CenterCell", *TRAIN_ARGUMENTS, "--workers", 2, "--name", "custom", "epochs=4"]
        result = self.run_json("submit", "--", "train", *argv)
        assert (result["status"], result["images"], result["folder"]) == ("finished", 16, f"{STORAGE}/runs/custom")
        assert self.get_runs()["custom"]["facts"]["workers"] == "2"
        self.trained = result

    def run_search(self):
        def get_upload_times():
            return {
                key: item.last_modified
                for key, item in self.list_objects().items()
                if key.split("/")[1] in upload_prefixes
            }

        upload_prefixes = ("shards", "uploads", "weights")
        before = get_upload_times()
        argv = ["fcos", *TRAIN_ARGUMENTS, "--space", "../space.yaml", "--confirm", 0, "--no-early-stop"]
        result = self.run_json("submit", "--", "tune", *argv, "--name", "search")
        trials = sorted((trial["params"]["lr"], trial["status"]) for trial in result["trials"])
        assert trials == [(0.001, "finished"), (0.002, "finished"), (0.004, "finished")]
        assert get_upload_times() == before
        self.best = result["best"]

    def compare_from_laptop(self):
        self.check_comparison("--cluster", "cluster.yaml")
        with subprocess.Popen(
            self.laptop.wrap_command(
                "timeout", 120, "detlab", "ui", "--no-browser", "--cluster", "detlab/cluster.yaml"
            ),
            stderr=subprocess.PIPE,
            text=True,
        ) as ui:
            assert "MLflow is at http://127.0.0.1:5000/" in ui.stderr.readline()
            page = f"http://127.0.0.1:5000/api/2.0/mlflow/runs/get?run_id={self.trained['run_id']}"
            assert (
                json.loads(self.run_on_laptop("curl", "--silent", page).stdout)["run"]["info"]["run_name"] == "custom"
            )
            psutil.Process(ui.pid).children()[0].terminate()

    def check_comparison(self, *options):
        result = self.run_json("compare", "custom", "search", "--html", "report.html", *options)
        scores = {run["name"]: run["metrics"]["ap"] for run in result["runs"]}
        assert len(scores) == 4
        for expected in (self.trained, self.best):
            assert abs(scores[expected["name"]] - expected["metrics"]["ap"]) < 1e-6
        assert "data:image/jpeg" in (self.laptop.home / "detlab/report.html").read_text()  # read from the shards in S3

    def submit_without_token(self):
        before = self.run_json("jobs", "list")
        for variable in ("RAY_AUTH_MODE=disabled", f"RAY_AUTH_TOKEN={'0' * 64}"):
            assert "token" in self.run_on_laptop(variable, "detlab", "submit", "--", "detectors", status=2).stderr
        assert self.run_json("jobs", "list") == before
        assert [(job["command"].split()[0], job["exit_status"]) for job in before] == [("train", 0), ("tune", 0)]

    def terminate_worker_and_stop_job(self):
        argv = ["fcos", *TRAIN_ARGUMENTS, "--workers", 2, "--name", "long", "epochs=1000"]
        job = self.run_on_laptop("detlab", "submit", "--detach", "--", "train", *argv).stdout.strip()
        self.wait_for_log(job, lambda log: "   2/1000" in log)
        lost = self.cloud.list_instances("worker")[0].id
        boto3.client("ec2").terminate_instances(InstanceIds=[lost])
        self.wait_for_log(job, lambda log: "/1000" in log.partition("resuming from step")[2])
        assert len({instance.id for instance in self.cloud.list_instances("worker")} - {lost}) == 2
        assert self.run_json("jobs", "stop", job)["exit_status"] == 130
        assert self.get_runs()["long"]["status"] == "interrupted"

    def shut_down_cluster(self):
        self.before = self.get_runs()
        self.run_on_laptop("ray", "down", "cluster.yaml", "--yes")
        assert not self.cloud.hosts
        assert "is not running" in self.run_on_laptop("detlab", "runs", "--cluster", "cluster.yaml", status=2).stderr
        self.assert_runs_unchanged(self.get_runs("--storage", STORAGE), "status", "metrics")
        self.check_comparison()

    def restart_stopped_head(self):
        self.start_cluster()
        self.assert_runs_unchanged(self.get_runs(), "status", "metrics", "run_id")

    def replace_head(self):
        boto3.client("ec2").terminate_instances(InstanceIds=[self.cloud.list_instances("head")[0].id])
        self.start_cluster()
        self.assert_runs_unchanged(self.get_runs(), "status", "metrics")
        self.check_comparison("--cluster", "cluster.yaml")

    def assert_runs_unchanged(self, runs, *fields):
        for field in fields:
            assert {name: run[field] for name, run in runs.items()} == {
                name: run[field] for name, run in self.before.items()
            }

    def check_permissions_and_ports(self):
        """Compare API calls with the IAM policy, and check the open ports. moto enforces neither."""
        stack = yaml.load((PROJECT_ROOT / "examples/aws-stack.yaml").read_text(), yaml.BaseLoader)  # which ignores !Ref
        statements = stack["Resources"]["HeadRole"]["Properties"]["Policies"][0]["PolicyDocument"]["Statement"]
        action_patterns = [
            statement["Action"] if isinstance(statement["Action"], list) else [statement["Action"]]
            for statement in statements
        ]
        allowed = ["sts:GetCallerIdentity", *itertools.chain(*action_patterns)]  # which needs no permission
        called = {action for address, action in self.cloud.calls if address not in (GATEWAY, "198.51.100.2")}
        assert "ec2:RunInstances" in called
        denied = {action for action in called if not any(fnmatch.fnmatch(action, pattern) for pattern in allowed)}
        assert denied == set()

        (group,) = boto3.client("ec2").describe_security_groups(GroupNames=["ray-autoscaler-detlab"])["SecurityGroups"]
        assert [(rule["FromPort"], rule["ToPort"]) for rule in group["IpPermissions"] if rule["IpRanges"]] == [(22, 22)]

    def check_token_is_not_leaked(self):
        """Search the bucket and every file of every host, including MLflow's database and the terminal log."""
        token = (self.laptop.home / ".ray/auth_token").read_bytes().strip()
        files = [Path(parent, name) for parent, _, names in os.walk(self.directory) for name in names]
        files_with_token = {file for file in files if file.is_file() and token in file.read_bytes()}
        assert files_with_token == {
            disk / "home/.ray/auth_token" for disk in (self.laptop.disk, *self.directory.glob("i-*"))
        }
        assert not [key for key, item in self.list_objects().items() if token in item.get()["Body"].read()]
