// Stands in for libnccl, and writes down each call. The real header checks every signature.

#include <nccl.h>
#include <stdio.h>
#include <string.h>

char calls[1 << 14];
_Atomic int result, async_result;
static char communicators[8];
static int made;

#define NOTE(format, ...)                                                                      \
  snprintf(calls + strlen(calls), sizeof calls - strlen(calls), "%s" format "\n", __func__, \
           ##__VA_ARGS__);                                                                     \
  return result
#define WHERE " comm=%td stream=%p"
#define HERE (char*)comm - communicators, (void*)stream

const int data_types[] = {ncclInt8,    ncclUint8,    ncclInt32,      ncclUint32,
                          ncclInt64,   ncclUint64,   ncclFloat16,    ncclFloat32,
                          ncclFloat64, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2};
const int reductions[] = {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg};
const int version[] = {NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH};
const int sizes[] = {sizeof(ncclResult_t), sizeof(ncclDataType_t), sizeof(ncclRedOp_t),
                     sizeof(ncclComm_t),   sizeof(ncclUniqueId)};

const char* ncclGetErrorString(ncclResult_t code) {
  return code == ncclRemoteError ? "remote error" : "other error";
}

const char* ncclGetLastError(ncclComm_t comm) { return "No space in /dev/shm\n"; }

ncclResult_t ncclGetVersion(int* code) {
  *code = NCCL_VERSION_CODE;
  return result;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++) id->internal[i] = (char)(2 * i);
  return result;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  ncclUniqueId expected;
  ncclGetUniqueId(&expected);
  *comm = (ncclComm_t)(communicators + made++);
  NOTE(" size=%d id=%s rank=%d", size, memcmp(&id, &expected, sizeof id) ? "wrong" : "same", rank);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = async_result;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { NOTE(" comm=%td", (char*)comm - communicators); }

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  NOTE(" %p>%p count=%zu type=%d op=%d" WHERE, from, to, count, type, op, HERE);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  NOTE(" %p>%p count=%zu type=%d" WHERE, from, to, count, type, HERE);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  NOTE(" %p>%p count=%zu type=%d op=%d" WHERE, from, to, count, type, op, HERE);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  NOTE(" %p>%p count=%zu type=%d root=%d" WHERE, from, to, count, type, root, HERE);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  NOTE(" %p count=%zu type=%d peer=%d" WHERE, from, count, type, peer, HERE);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  NOTE(" %p count=%zu type=%d peer=%d" WHERE, to, count, type, peer, HERE);
}

ncclResult_t ncclGroupStart(void) { NOTE(""); }

ncclResult_t ncclGroupEnd(void) { NOTE(""); }
