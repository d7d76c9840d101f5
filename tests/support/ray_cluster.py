"""A Ray cluster of two nodes on 127.0.0.1. It prints its address, and runs until stdin closes."""

import os
import sys
from unittest import mock

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with reporting off, the API server would ask cloud metadata services where it runs.
with mock.patch.object(Node, "start_api_server"):
    cluster = Cluster()
    for node in "ab":
        # Ray only counts and names GPUs, so these need not exist.
        os.environ["CUDA_VISIBLE_DEVICES"] = f"GPU-{node}0,GPU-{node}1"
        cluster.add_node(num_cpus=2, num_gpus=2, include_dashboard=False, no_monitor=True)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
