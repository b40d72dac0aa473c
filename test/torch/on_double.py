"""Runs the script that it is given with a real torch.distributed, whose "nccl" is the double and whose tensors are on the CPU.

The rendezvous, the store and its prefixes are PyTorch's own. Only ProcessGroupNCCL is replaced, which a build without CUDA lacks.
"""

import ctypes
import os
import runpy
import sys
import time

import torch
import torch.distributed as dist

# A PyTorch with CUDA has loaded the real libraries, whose functions the double must not call in place of its own.
double = ctypes.CDLL(os.environ["BUNCCL_LIBNCCL"], mode=os.RTLD_DEEPBIND)
TYPES = {torch.float32: 7, torch.bfloat16: 9}
SUM, TO_GPU, TO_HOST, NOT_READY = 0, 1, 2, 600


class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


class Config(ctypes.Structure):
    _fields_ = [("size", ctypes.c_size_t), ("magic", ctypes.c_uint), ("version", ctypes.c_uint), ("blocking", ctypes.c_int)]


def call(name, *args):
    status = getattr(double, name)(*args)
    assert status == 0, f"{name} failed with status {status}"


class Group(dist.ProcessGroup):
    is_eager = False

    def __init__(self, store, rank, size, _timeout):
        super().__init__(rank, size)
        self.store, self.place, self.comm, self.stream = store, (rank, size), None, ctypes.c_void_p()
        if Group.is_eager:
            self.connect()

    def connect(self):
        """As in ProcessGroupNCCL, the key is the number of communicators that the group has made before."""
        (rank, size), id, self.comm = self.place, Id(), ctypes.c_void_p()
        if rank == 0:
            call("ncclGetUniqueId", ctypes.byref(id))
            self.store.set("0", bytes(id))
        id = Id.from_buffer_copy(self.store.get("0"))
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21700, 1)
        call("ncclCommInitRankConfig", ctypes.byref(self.comm), size, id, rank, ctypes.byref(config))
        call("cudaStreamCreateWithFlags", ctypes.byref(self.stream), 1)

    def run(self, name, tensor, argument):
        if not self.comm:
            self.connect()
        host, gpu, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(), ctypes.c_size_t(tensor.nbytes)
        call("cudaMalloc", ctypes.byref(gpu), size)
        call("cudaMemcpyAsync", gpu, host, size, TO_GPU, self.stream)
        call(name, gpu, gpu, ctypes.c_size_t(tensor.numel()), TYPES[tensor.dtype], argument, self.comm, self.stream)
        call("cudaMemcpyAsync", host, gpu, size, TO_HOST, self.stream)
        while double.cudaStreamQuery(self.stream) == NOT_READY:
            time.sleep(0.001)
        done = torch.futures.Future()
        done.set_result([tensor])
        return torch._C._distributed_c10d._create_work_from_future(done)

    def allreduce(self, tensors, _options):
        return self.run("ncclAllReduce", tensors[0], SUM)

    def broadcast(self, tensors, options):
        return self.run("ncclBroadcast", tensors[0], options.rootRank)

    def getBackendName(self):
        return "double"


def init_process_group(backend, device_id=None):
    assert backend == "nccl"
    Group.is_eager = device_id is not None
    real_init("double")


def destroy_process_group():
    call("ncclCommDestroy", dist.group.WORLD.comm)
    real_destroy()


dist.Backend.register_backend("double", Group, devices=["cuda"])
real_init, dist.init_process_group = dist.init_process_group, init_process_group
real_destroy, dist.destroy_process_group = dist.destroy_process_group, destroy_process_group
torch.cuda.device_count = lambda: int(os.environ["DOUBLE_GPUS"])
torch.cuda.set_device = lambda device: call("cudaSetDevice", device.index)
torch.set_default_device = lambda device: None

sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
