"""AWS simulated by moto and SeaweedFS. Each instance that moto launches becomes a `Host`."""

import io
import itertools
import json
import logging
import subprocess
import threading
import time
from urllib.parse import parse_qs

import boto3
import moto.ec2.models.elastic_network_interfaces as interfaces
from botocore.exceptions import BotoCoreError, ClientError
from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from tests.multihost.hosts import GATEWAY, Host

REGION, BUCKET = "us-west-2", f"detlab-{DEFAULT_ACCOUNT_ID}"
AWS_ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://{GATEWAY}:4566",
    "AWS_ENDPOINT_URL_S3": f"http://{GATEWAY}:8333",
    "AWS_ACCESS_KEY_ID": "example",
    "AWS_SECRET_ACCESS_KEY": "example",
    "AWS_DEFAULT_REGION": REGION,
    "AWS_EC2_METADATA_DISABLED": "true",
}


class SimulatedCloud:
    """`AWS_ENVIRONMENT` must be in this process's environment. Hosts get `environment`."""

    def __init__(self, directory, environment):
        self.directory, self.environment = directory, environment
        self.hosts, self.ec2 = {}, ec2_backends[DEFAULT_ACCOUNT_ID][REGION]
        self.calls = set()  # (caller address, IAM action)
        host_numbers = itertools.count(10)
        interfaces.random_public_ip = lambda: f"{GATEWAY.rpartition('.')[0]}.{next(host_numbers)}"

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.moto = DomainDispatcherApplication(create_backend_app)
        threading.Thread(target=make_server(GATEWAY, 4566, self._handle_request).serve_forever, daemon=True).start()
        self._serve_s3()

    def list_instances(self, node_kind):
        """Return the running moto instances whose ray-node-type tag is `node_kind`."""
        tag, running = {"key": "ray-node-type", "value": node_kind}.items(), self.ec2.all_running_instances()
        return [instance for instance in running if any(tag <= entry.items() for entry in instance.get_tags())]

    def _handle_request(self, request, start_response):
        """Handle requests serially, so that a host has started or stopped when the call returns."""
        body = request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        service = request["HTTP_AUTHORIZATION"].split("/")[3]
        self.calls.add((request["REMOTE_ADDR"], f"{service}:{parse_qs(body.decode())['Action'][0]}"))
        response = list(self.moto(request | {"wsgi.input": io.BytesIO(body)}, start_response))
        running = {instance.id: instance for instance in self.ec2.all_running_instances()}
        for name in self.hosts.keys() - running:
            self.hosts.pop(name).power_off()
        for name in running.keys() - self.hosts:
            instance = running[name]
            addresses = [f"{instance.private_ip}/16", f"{instance.public_ip}/24"]
            self.hosts[name] = Host(name, self.directory / name, addresses, self.environment)
            self.hosts[name].serve_ssh(self.ec2.key_pairs[instance.key_name].material_public.decode())
        return response

    def _serve_s3(self):
        (directory := self.directory / "s3").mkdir()
        keys = {
            "accessKey": AWS_ENVIRONMENT["AWS_ACCESS_KEY_ID"],
            "secretKey": AWS_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
        }
        user = {"name": "example", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (directory / "users.json").write_text(json.dumps({"identities": [user]}))
        options = [f"-ip={GATEWAY}", "-dir=.", "-master.volumeSizeLimitMB=256", "-volume.max=32", "-master.peers=none"]
        with (directory / "log").open("w") as log:
            command = ["weed", "server", "-s3", "-s3.config=users.json", *options]
            subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
        for _ in range(120):
            try:
                boto3.client("s3").create_bucket(Bucket=BUCKET)
                return
            except BotoCoreError, ClientError:
                time.sleep(1)
        raise TimeoutError(f"SeaweedFS did not start. See {directory / 'log'}.")
