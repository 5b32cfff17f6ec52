"""Which nodes a trial asks for: of Ray's own autoscaler, given a `ray up` file, and among those that are there."""

import dataclasses
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from support import invoke

from orchestrator.errors import RunError
from orchestrator.executors.ray.inventory import Inventory, Node
from orchestrator.machine import hardware
from orchestrator.sweep.options import Options
from orchestrator.units import GIB

WAITING = Options(Path(), address="auto", wait=True)
GCP = ["gcp", "--project", "p"]


def point(gpu_type):
    return SimpleNamespace(value={"gpu_type": gpu_type}.get, real_ranks=1)


def launched(words, gpu_type, trials):
    """The node types that the autoscaler starts, on a cluster that has only its head."""
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil
    from ray.core.generated.common_pb2 import LabelSelectorOperator

    selector = Inventory([], WAITING, "the cluster", print).selector_for(point(gpu_type), set())
    constraints = [
        (label, LabelSelectorOperator.LABEL_OPERATOR_IN, re.fullmatch(r"in\((.*)\)", values)[1].split(","))
        for label, values in selector.items()
    ]
    request = ResourceRequestUtil.make({"GPU": 1}, label_selectors=[constraints] if constraints else None)
    config = AutoscalingConfig(yaml.safe_load(invoke("cluster", "template", *words).stdout), skip_content_hash=True)
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=config.get_node_type_configs(),
            max_num_nodes=config.get_max_num_nodes(),
            resource_requests=ResourceRequestUtil.group_by_count([request] * trials),
        )
    )
    return {launch.instance_type: launch.count for launch in reply.to_launch}


@pytest.mark.parametrize(
    ("words", "gpu_type", "expected"),
    [
        (["aws"], "l4", {"gpu": 5}),
        (["aws"], None, {"gpu": 5}),
        (["aws"], "l40s", {}),
        (["aws", "--gpus", 4], "L4", {"gpu": 2}),
        (["aws", "--instance", "p4de.24xlarge"], "a100", {"gpu": 1}),
        (["aws", "--instance", "p4de.24xlarge"], "a100-80gb", {"gpu": 1}),
        (["aws", "--instance", "p4d.24xlarge"], "a100-80gb", {}),
        (["aws", "--instance", "p5.48xlarge"], "h100-80gb", {"gpu": 1}),
        (GCP, "l4", {"gpu": 5}),
        ([*GCP, "--instance", "a2-highgpu-2g"], "A100-40GB", {"gpu": 3}),
        ([*GCP, "--instance", "g4-standard-48"], "rtx-pro-6000", {"gpu": 5}),
        # All of one's own hosts start at once, and label themselves.
        (["hosts", "--hosts", "10.0.0.1,10.0.0.2,10.0.0.3"], "l4", {"local.cluster.node": 2}),
    ],
    ids=str,
)
def test_the_autoscaler_starts_the_right_nodes(words, gpu_type, expected):
    assert launched([*words, "--nodes", 8], gpu_type, trials=5) == expected


def node(name, gib, driver_cuda=13):
    machine = hardware.look("")
    gpu = hardware.Gpu(f"NVIDIA A100-SXM4-{gib}GB", "GPU-a", gib * GIB, (8, 0))
    versions = machine.versions | {"cuda": "13.0"}
    machine = dataclasses.replace(machine, node=name, gpus=(gpu,), versions=versions, driver_cuda=driver_cuda)
    return Node(name, machine, 1, 1, "A100")


def test_nodes_with_one_label_are_told_apart_by_their_gpus():
    joining = Node("new", None, 1, 1, "A100")
    inventory = Inventory([node("small", 40), node("large", 80), joining], WAITING, "the cluster", pytest.fail)
    assert inventory.selector_for(point("a100-80gb"), set())["ray.io/node-id"] == "!in(small)"
    assert [inventory.vetted_for(point(name)) for name in ("a100-80gb", "a100")] == [{"large"}, {"small", "large"}]


def test_a_node_with_an_old_driver_is_named_once_and_gets_no_trial():
    said, old, good = [], node("old", 40, driver_cuda=12), node("good", 40)
    inventory = Inventory([], WAITING, "the cluster", said.append)
    for _ in range(2):
        inventory.follow([old, good])
    assert len(said) == 1 and re.search("on old, .*driver.* is too old", said[0])
    assert (inventory.selector_for(point(None), set()), inventory.devices()) == ({"ray.io/node-id": "!in(old)"}, 1)
    with pytest.raises(RunError, match="no working GPU: on old"):
        inventory.follow([old])
