"""The device, precision and threads that one rank computes with."""

import ctypes
import os
import platform
import warnings
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from detector.config.settings import Compute
from detector.runtime.context import RankContext
from detector.utils.errors import UserError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MOST_WORKERS = 8


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    backbone_dtype: torch.dtype
    head_dtype: torch.dtype
    cpus: int  # this rank's share
    wanted_workers: int | str

    def workers(self, augmenting: bool = False) -> int:
        if isinstance(self.wanted_workers, int):
            return self.wanted_workers
        if self.device.type == "cuda":
            wanted = max(self.cpus - 1, 2 if augmenting else 0)
        elif not augmenting:
            wanted = 0
        elif self.device.type == "mps":
            wanted = 2
        else:
            # A worker that takes one thread's core holds up all the others, which costs more than the loading does.
            wanted = max(self.cpus - torch.get_num_threads(), self.cpus // 8)
        return min(wanted, _MOST_WORKERS)

    def spare_device_bytes(self) -> int:
        """Free memory that is the device's own."""
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        backbone, head = (str(dtype).removeprefix("torch.") for dtype in (self.backbone_dtype, self.head_dtype))
        threads = torch.get_num_threads()
        return f"{name}, {threads} thread{'s' if threads > 1 else ''}, backbone {backbone}, head {head}"


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def choose_hardware(settings: Compute, context: RankContext) -> Hardware:
    """This changes nothing in the process."""
    cpus = max(1, min(context.cpus, usable_cpus()) if context.cpus else usable_cpus() // context.local_ranks)
    wanted = "cuda" if settings.device == "auto" and context.has_gpu else settings.device
    device = _device(wanted, context.local_rank, context.local_ranks)
    return Hardware(device, *working_dtypes(settings.precision, device), cpus, settings.workers)


def set_up(settings: Compute, context: RankContext) -> Hardware:
    """Choose the device, and configure torch for this whole process."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic cuBLAS needs it before first use
    hardware = choose_hardware(settings, context)
    cores = max(1, (psutil.cpu_count(logical=False) or hardware.cpus) // context.local_ranks)
    torch.set_num_threads(settings.threads if isinstance(settings.threads, int) else min(hardware.cpus, cores))
    keep_freed_memory()
    if hardware.device.type == "cuda":
        torch.cuda.set_device(hardware.device)
        torch.use_deterministic_algorithms(settings.deterministic)
    return hardware


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once; faulting them in again halves a CPU backbone's speed."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(_M_ARENA_MAX, 1)  # other threads' arenas ignore both


def _device(wanted: str, local_rank: int, local_ranks: int) -> torch.device:
    if wanted == "auto":
        has_mps = local_ranks == 1 and torch.backends.mps.is_available()
        wanted = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if wanted == "mps" and not (torch.backends.mps.is_available() and local_ranks == 1):
        raise UserError("--device mps needs one process on a Mac with an Apple GPU. Use --device cpu.")
    if wanted != "cuda":
        return torch.device(wanted)
    if cause := why_no_cuda(local_rank):
        raise UserError(f"torch {torch.__version__} cannot use the GPU: {cause}. To run anyway, pass --device cpu.")
    return torch.device("cuda", local_rank)


def why_no_cuda(index: int) -> str | None:
    if not torch.backends.cuda.is_built():
        return "it is a CPU build; install a CUDA build"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        return (
            "there is no NVIDIA driver here, "
            f"or it is too old for CUDA {torch.version.cuda} ({str(error).split('. ')[0]})"
        )
    if index >= torch.cuda.device_count():
        return f"rank {index} of this machine needs its own, and there are {torch.cuda.device_count()}; lower --procs"
    try:
        torch.ones(1, device=f"cuda:{index}").add_(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            return str(error).partition("\n")[0]
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(index))
        return (
            f"it is built for {' '.join(torch.cuda.get_arch_list())}, and the {torch.cuda.get_device_name(index)} is "
            f"{architecture}; install a build that has it (cu126 for a V100)"
        )
    return None


def working_dtypes(precision: str, device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """The backbone's and the head's."""
    if precision != "auto":
        return _DTYPES[precision], _DTYPES[precision]
    if device.type == "cuda":
        half = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return half, half
    # The head stays in fp32, so that the number of ranks changes a result only by fp32's rounding.
    has_bf16 = device.type == "cpu" and _cpu_has_bf16()
    return torch.bfloat16 if has_bf16 else torch.float32, torch.float32


def _cpu_has_bf16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "avx512_bf16" in description.read_text()
