"""gpt-oss's MXFP4 experts, whose levels are stored in a block for each group."""

from collections.abc import Mapping
from typing import Any

from tokenmill_worker.weights.formats.fp4 import MXFP4_GROUP, count_groups, read_mxfp4
from tokenmill_worker.weights.formats.stored import Module, Reader, StoredMatrix


def mxfp4(config: Mapping[str, Any]) -> Reader:
    """No key of the config changes the format, and the tensors' names show what is quantised."""
    return _find


def _find(module: Module) -> StoredMatrix | None:
    if not module.has("weight_blocks"):
        return None
    shape = module.outputs, count_groups(module, MXFP4_GROUP), MXFP4_GROUP // 2
    return read_mxfp4(module, module.tensor("weight_blocks", ["uint8"], shape), "weight_scales")
