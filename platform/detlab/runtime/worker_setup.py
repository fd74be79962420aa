"""Setting up a Ray worker's device and process group."""

import os
import socket
import tempfile
import uuid
from contextlib import AbstractContextManager, nullcontext

import ray
import ray.train
import torch
from ray.train.collective import broadcast_from_rank_zero

from detlab.distributed import DistributedContext
from detlab.errors import UsageError
from detlab.gpu_support import check_gpu_support
from detlab.runtime.network import find_free_port, find_interface, format_tcp_url, resolve_address
from detlab.runtime.resources import Allocation
from detlab_pipelines.stream.sampler import RankInfo


def setup_device(allocation: Allocation) -> torch.device:
    """Set the thread count and select the GPU that Ray assigned to this process. Return the device."""
    torch.set_num_threads(allocation.threads)
    if not allocation.gpus:
        return torch.device("cpu")
    visible_devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    device = torch.device("cuda", visible_devices.index(str(ray.get_gpu_ids()[0])))
    check_gpu_support(device)
    torch.cuda.set_device(device)
    return device


def setup_distributed(allocation: Allocation) -> AbstractContextManager[DistributedContext]:
    """Set up the device and process group of this Ray Train worker."""
    context, device = ray.train.get_context(), setup_device(allocation)
    rank_info = RankInfo(context.get_world_rank(), context.get_world_size())
    return (
        DistributedContext.init_process_group(device, rank_info, _create_rendezvous_url())
        if rank_info.world_size > 1
        else nullcontext(DistributedContext(device))
    )


def _create_rendezvous_url() -> str:
    """Return rank 0's rendezvous URL. Point Gloo and NCCL at Ray's interface, which is loopback for a local Ray."""
    node_address = ray.util.get_node_ip_address()
    address = resolve_address(node_address)
    if interface := find_interface(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", NCCL matches it as a prefix
    if address.is_loopback:  # torch's TCP store would listen on every interface
        url = f"file://{tempfile.gettempdir()}/detlab-{uuid.uuid4().hex}"
    else:
        url = format_tcp_url(address, find_free_port(str(address)))
    main_hostname, url = broadcast_from_rank_zero((socket.gethostname(), url))
    if address.is_loopback and main_hostname != socket.gethostname():
        raise UsageError(
            f"The node address {node_address} resolves to the loopback address {address} on {socket.gethostname()}, "
            f"which {main_hostname} cannot reach. Pass the node's IP address to `ray start --node-ip-address`."
        )
    return url
