"""NVML's view of the GPUs that the job uses. Silent without a GPU or the library."""

from __future__ import annotations

import contextlib
from time import monotonic
from typing import Any

from dltrace.journal import events, records
from dltrace.journal.writer import Writer
from dltrace.monitor.roster import Member

_INTERVAL = 5.0  # a query takes the driver's locks, which the trainer needs too


class Gpus:
    def __init__(self, journal: Writer) -> None:
        self._journal = journal
        self._nvml: Any = None
        self._errors: Any = None
        self._handles: dict[int, Any] = {}
        self._tried: set[tuple[int, int]] = set()
        self._due = 0.0

    def sample(self, trainers: list[Member]) -> None:
        if (now := monotonic()) < self._due:
            return
        for trainer in trainers:
            for device in (
                trainer.journal.events(events.CudaDevice) if trainer.journal.written(records.CudaMemory) else ()
            ):
                if (trainer.pid, device.device) not in self._tried:
                    self._tried.add((trainer.pid, device.device))
                    self._add(device, trainer)
        self._due = now + _INTERVAL if self._handles else 0.0
        for index, handle in self._handles.items():
            with contextlib.suppress(self._nvml.NVMLError):
                self._sample_gpu(now, index, handle)
        self.note_errors()

    def _add(self, device: events.CudaDevice, trainer: Member) -> None:
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            if self._nvml is None:
                pynvml.nvmlInit()
                self._nvml, self._errors = pynvml, pynvml.nvmlEventSetCreate()
            # NVML ignores CUDA_VISIBLE_DEVICES, so the number that torch uses is not its number.
            started = trainer.journal.last(events.Started)
            visible = (started.environment if started else {}).get("CUDA_VISIBLE_DEVICES", "").split(",")
            name = f"GPU-{device.uuid}" if device.uuid else "".join(visible[device.device : device.device + 1]).strip()
            name = name or str(device.device)
            handle = (
                pynvml.nvmlDeviceGetHandleByIndex(int(name))
                if name.isdecimal()
                else pynvml.nvmlDeviceGetHandleByUUID(name)
            )
            if (index := pynvml.nvmlDeviceGetIndex(handle)) not in self._handles:
                self._handles[index] = handle
                pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._errors)

    def _sample_gpu(self, now: float, index: int, handle: Any) -> None:
        nvml = self._nvml
        memory, use = nvml.nvmlDeviceGetMemoryInfo(handle), nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        throttled = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        self._journal.record(records.GpuSample(now, index, use, memory.used, memory.total, throttled))
        for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle):
            self._journal.record(records.GpuProcess(now, index, process.pid, process.usedGpuMemory or 0))

    def note_errors(self) -> None:
        if self._handles:
            with contextlib.suppress(self._nvml.NVMLError):  # a timeout, once there are none left
                for _ in range(8):
                    event = self._nvml.nvmlEventSetWait(self._errors, 0)
                    self._journal.emit(
                        events.GpuError(monotonic(), self._nvml.nvmlDeviceGetIndex(event.device), event.eventData)
                    )
