"""How ranks share a machine's cores and memory, and arrive at one memory plan."""

import os
import sys
from collections.abc import Sequence

from tokenmill_config import Config, replace
from tokenmill_worker.distributed.world import World
from tokenmill_worker.host import Memory, allowed_cores, usable_cores
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.startup.memory_plan import MemoryPlan


def claim_cores(config: Config, world: World) -> Config:
    """Take an equal share, and keep to cores that no neighbour has if there are enough.

    Threads that start after this inherit the cores.
    """
    index, sharers = world.local_rank, len(world.neighbours)
    threads = config.device.cpu_threads or max(usable_cores() // sharers, 1)
    if sys.platform == "linux":
        cores = allowed_cores()
        each = len(cores) // sharers
        if threads <= each:
            own = cores[index * each : (index + 1) * each]
            os.sched_setaffinity(0, [cpu for core in own for cpu in core])
    return replace(config, device={"cpu_threads": threads})


def share_of(memory: Memory, world: World, shards: Sequence[Shard]) -> Memory:
    """Of the host's memory, in proportion to the weights that each neighbour has to hold."""
    own = shards[world.rank].spec.parameters
    together = sum(shards[rank].spec.parameters for rank in world.neighbours)
    return Memory(memory.total * own // together, memory.free * own // together)


def agree_on(plan: MemoryPlan, world: World) -> MemoryPlan:
    """The limits that every rank can meet, and the bytes that all of them then hold together."""
    plans = world.gather("memory plan", plan)
    blocks = min(plan.num_blocks for plan in plans)
    return MemoryPlan(
        max_model_len=min(plan.max_model_len for plan in plans),
        max_step_tokens=min(plan.max_step_tokens for plan in plans),
        num_blocks=blocks,
        weight_bytes=sum(plan.weight_bytes for plan in plans),
        kv_bytes=sum(plan.kv_bytes // plan.num_blocks * blocks for plan in plans),
        spare_bytes=min(plan.spare_bytes for plan in plans),
    )
