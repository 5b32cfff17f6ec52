"""A real multi-node Ray on loopback, with logical GPUs, in a process of its own. It takes commands on stdin."""

import json
import os
import sys
from unittest import mock

from orchestrator.clusters import offline

offline.prepare(loopback=True)

from ray._private.node import Node  # noqa: E402
from ray._raylet import GcsClient  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402


def main():
    with mock.patch.object(Node, "start_api_server"):  # it would probe cloud metadata services
        head = {"include_dashboard": False, "num_cpus": 0, "object_store_memory": 10**8}
        cluster = Cluster(initialize_head=True, head_node_args=head)
    nodes = {}
    try:
        print(json.dumps([cluster.address]), flush=True)
        for line in sys.stdin:
            command, name, gpu_type, visible = json.loads(line)
            answer = None
            if command == "add":
                os.environ.update(NODE_NAME=name, CUDA_VISIBLE_DEVICES=visible)
                labels = {"ray.io/accelerator-type": gpu_type}
                nodes[name] = cluster.add_node(num_cpus=2, num_gpus=2, labels=labels, object_store_memory=10**8)
            elif command == "demand":  # as an autoscaler reads it
                usage = GcsClient(cluster.address).get_all_resource_usage().resource_usage_data
                waiting = usage.resource_load_by_shape.resource_demands
                answer = sum(
                    d.backlog_size + d.num_ready_requests_queued + d.num_infeasible_requests_queued for d in waiting
                )
            else:
                cluster.remove_node(nodes.pop(name), allow_graceful=False)
            print(json.dumps([answer]), flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
