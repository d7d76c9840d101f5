"""ctypes bindings for NCCL. `nccl.h` documents the calls."""

import ctypes
import importlib.util
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch

from tokenmill_config import ConfigError
from tokenmill_worker.distributed.communicator import Reduction

UNIQUE_ID_BYTES = 128

ncclResult_t = ncclDataType_t = ncclRedOp_t = c_int
ncclComm_t = cudaStream_t = c_void_p


class ncclUniqueId(ctypes.Structure):
    # Not c_char: ctypes would cut the value at its first zero.
    _fields_ = (("internal", ctypes.c_ubyte * UNIQUE_ID_BYTES),)


class DataType(IntEnum):
    INT8 = 0
    UINT8 = 1
    INT32 = 2
    UINT32 = 3
    INT64 = 4
    UINT64 = 5
    FLOAT16 = 6
    FLOAT32 = 7
    FLOAT64 = 8
    BFLOAT16 = 9
    FLOAT8_E4M3FN = 10
    FLOAT8_E5M2 = 11

    @classmethod
    def from_torch(cls, dtype: torch.dtype) -> "DataType":
        name = str(dtype).removeprefix("torch.").upper()
        if name not in cls.__members__:
            raise ValueError(f"NCCL has no data type for {dtype}.")
        return cls[name]


class RedOp(IntEnum):
    SUM = 0
    PRODUCT = 1
    MAX = 2
    MIN = 3
    AVG = 4

    @classmethod
    def from_op(cls, op: Reduction | torch.distributed.ReduceOp.RedOpType) -> "RedOp":
        if op.name not in cls.__members__:
            raise ValueError(f"NCCL has no reduction for {op.name}.")
        return cls[op.name]


class NcclError(RuntimeError):
    pass


_BUFFERS = (c_void_p, c_void_p, c_size_t, ncclDataType_t)
_WHERE = (ncclComm_t, cudaStream_t)
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetUniqueId": (POINTER(ncclUniqueId),),
    "ncclCommInitRank": (POINTER(ncclComm_t), c_int, ncclUniqueId, c_int),
    "ncclCommGetAsyncError": (ncclComm_t, POINTER(ncclResult_t)),
    "ncclCommAbort": (ncclComm_t,),
    "ncclAllReduce": (*_BUFFERS, ncclRedOp_t, *_WHERE),
    "ncclAllGather": (*_BUFFERS, *_WHERE),
    "ncclReduceScatter": (*_BUFFERS, ncclRedOp_t, *_WHERE),
    "ncclBroadcast": (*_BUFFERS, c_int, *_WHERE),
    "ncclSend": (c_void_p, c_size_t, ncclDataType_t, c_int, *_WHERE),
    "ncclRecv": (c_void_p, c_size_t, ncclDataType_t, c_int, *_WHERE),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
}


class Nccl:
    """The loaded library. Buffers, communicators and streams are passed as addresses."""

    def __init__(self, path: str | Path) -> None:
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise ConfigError(
                f"NCCL, which joins GPUs, cannot be loaded ({error}). "
                "Install a CUDA build of torch, which brings it."
            ) from None
        self._functions = {name: getattr(library, name) for name in _PARAMETERS}
        for name, function in self._functions.items():
            function.argtypes, function.restype = _PARAMETERS[name], ncclResult_t
        self._error_string = library.ncclGetErrorString
        self._error_string.argtypes, self._error_string.restype = (ncclResult_t,), c_char_p
        self._last_error = library.ncclGetLastError
        self._last_error.argtypes, self._last_error.restype = (ncclComm_t,), c_char_p

    def error_string(self, result: int) -> str:
        return str(self._error_string(result).decode())

    def version(self) -> tuple[int, int, int]:
        code = c_int()
        self._call("ncclGetVersion", code)
        return code.value // 10000, code.value // 100 % 100, code.value % 100

    def unique_id(self) -> bytes:
        made = ncclUniqueId()
        self._call("ncclGetUniqueId", made)
        return bytes(made)

    def init_rank(self, size: int, unique_id: bytes, rank: int) -> int:
        """Create a communicator on the current device. Returns once every rank has called this."""
        comm = ncclComm_t()
        self._call("ncclCommInitRank", comm, size, ncclUniqueId.from_buffer_copy(unique_id), rank)
        return comm.value or 0

    def check_async(self, comm: int) -> None:
        """Raise the error of work that was already enqueued, such as the loss of a peer."""
        result = ncclResult_t()
        self._call("ncclCommGetAsyncError", comm, result)
        self._check("Enqueued NCCL work", result.value)

    def abort(self, comm: int) -> None:
        self._call("ncclCommAbort", comm)

    def all_reduce(
        self, source: int, out: int, count: int, kind: DataType, op: RedOp, comm: int, stream: int
    ) -> None:
        self._call("ncclAllReduce", source, out, count, kind, op, comm, stream)

    def all_gather(
        self, source: int, out: int, count: int, kind: DataType, comm: int, stream: int
    ) -> None:
        """`count` is the number of elements in one rank's part."""
        self._call("ncclAllGather", source, out, count, kind, comm, stream)

    def reduce_scatter(
        self, source: int, out: int, count: int, kind: DataType, op: RedOp, comm: int, stream: int
    ) -> None:
        """`count` is the number of elements in one rank's part."""
        self._call("ncclReduceScatter", source, out, count, kind, op, comm, stream)

    def broadcast(
        self, source: int, out: int, count: int, kind: DataType, root: int, comm: int, stream: int
    ) -> None:
        self._call("ncclBroadcast", source, out, count, kind, root, comm, stream)

    def send(
        self, source: int, count: int, kind: DataType, peer: int, comm: int, stream: int
    ) -> None:
        self._call("ncclSend", source, count, kind, peer, comm, stream)

    def receive(
        self, out: int, count: int, kind: DataType, peer: int, comm: int, stream: int
    ) -> None:
        self._call("ncclRecv", out, count, kind, peer, comm, stream)

    def group_start(self) -> None:
        self._call("ncclGroupStart")

    def group_end(self) -> None:
        self._call("ncclGroupEnd")

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, self._functions[name](*arguments))

    def _check(self, what: str, result: int) -> None:
        if result != 0:
            # The code names only a kind of failure, such as "unhandled system error".
            cause = self._last_error(None).decode(errors="replace").strip()
            raise NcclError(f"{what} failed: {self.error_string(result)}. {cause}".rstrip())


def find_library() -> str:
    """Prefer torch's own copy, because two NCCLs in one process get in each other's way."""
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        if (path := Path(folder, "nccl/lib/libnccl.so.2")).exists():
            return str(path)
    return "libnccl.so.2"
