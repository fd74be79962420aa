"""A driver that prints the device assignment of five workers as JSON. Only the calls that need a GPU are replaced."""

import json
import os
from functools import partial
from unittest.mock import patch

import ray
import torch
import torch.distributed as dist
from ray.util.queue import Queue

from detlab.runtime import worker_setup
from detlab.runtime.resources import allocate_resources, list_cluster_nodes
from detlab.runtime.session import open_ray_session
from detlab.runtime.worker_group import run_on_workers


def report_assignment(allocation, queue):
    assignment, init_process_group = {}, dist.init_process_group

    def init_with_gloo(backend, *arguments, device_id=None):
        assignment.update(backend=backend, bound_device=str(device_id))
        init_process_group("gloo", *arguments)

    with (
        patch.object(worker_setup, "check_gpu_support"),
        patch.object(torch.cuda, "set_device") as set_device,
        patch.object(dist, "init_process_group", init_with_gloo),
        worker_setup.setup_distributed(allocation) as dist_context,
    ):
        assignment.update(
            node=ray.get_runtime_context().get_node_id(),
            device=str(dist_context.device),
            current_device=str(set_device.call_args.args[0]),
            physical_gpu=os.environ["CUDA_VISIBLE_DEVICES"].split(",")[dist_context.device.index],
            reserved_gpu=str(ray.get_gpu_ids()[0]),
            nccl_interface=os.environ["NCCL_SOCKET_IFNAME"],
        )
        if assignments := dist_context.gather(assignment):
            queue.put(assignments)


if __name__ == "__main__":
    with open_ray_session():
        allocation, queue = allocate_resources(list_cluster_nodes(), None), Queue(actor_options={"num_cpus": 0})
        run_on_workers(partial(report_assignment, allocation, queue), allocation)
        print(json.dumps(queue.get()))
