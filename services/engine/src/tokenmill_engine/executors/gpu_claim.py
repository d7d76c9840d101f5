"""Engines that see the same GPUs each take free ones, by locking a file for each.

The kernel drops a lock when its holder dies, however it dies, so a claim is never stale.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tokenmill_config import Config, ConfigError, cache_dir
from tokenmill_config.folders import user_path

_log = logging.getLogger(__name__)

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@contextlib.contextmanager
def claim_gpus(config: Config) -> Iterator[bool]:
    """Workers that start inside see only the claimed GPUs. Yields whether there are any."""
    # Ray hands out GPUs itself.
    unwanted = (
        config.device.backend == "cpu" or config.parallel.distributed_executor_backend == "ray"
    )
    gpus = {} if unwanted else _visible_gpus()
    if not gpus:
        yield False
        return
    count = config.parallel.world_size
    folder = user_path(config.fleet.gpu_lock_dir or cache_dir() / "gpus")
    with _lock_free(folder, list(gpus), count) as claimed:
        if claimed:
            os.environ[_VISIBLE] = ",".join(gpus[uuid] for uuid in claimed)
            _log.info("Claimed GPU %s.", os.environ[_VISIBLE])
        else:
            _log.warning(
                "This engine needs %d of the %d GPUs, but other engines have claimed too many, so "
                "it shares the first. Their --gpu-memory-utilization must add up to less than 1.",
                count,
                len(gpus),
            )
        yield True


def _visible_gpus() -> dict[str, str]:
    """Map each GPU's UUID, which is the same in every container, to its name for CUDA."""
    if not (program := shutil.which("nvidia-smi")):
        return {}
    query = [program, "--query-gpu=uuid", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    uuids = answer.stdout.split() if answer.returncode == 0 else []
    if _VISIBLE not in os.environ:
        return {uuid: uuid for uuid in uuids}
    by_index = {str(index): uuid for index, uuid in enumerate(uuids)}
    names = (name.strip() for name in os.environ[_VISIBLE].split(","))
    return {by_index.get(name, name): name for name in names if name not in ("", "-1")}


@contextlib.contextmanager
def _lock_free(folder: Path, uuids: list[str], count: int) -> Iterator[list[str]]:
    """Lock `count` of the GPUs, or none if too few are free."""
    with contextlib.ExitStack() as held:
        claimed: list[str] = []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # One engine chooses at a time, or two could each take half of what either needs.
            with (folder / "choosing").open("a") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                for uuid in uuids:
                    file = held.enter_context((folder / uuid.replace("/", "-")).open("a"))
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        claimed.append(uuid)
                    if len(claimed) == count:
                        break
                else:
                    held.close()
                    claimed = []
        except OSError as error:
            raise ConfigError(
                f"Cannot claim a GPU in {folder}: {error.strerror}. "
                "Give --gpu-lock-dir a folder that all of this machine's engines can write to."
            ) from None
        yield claimed
