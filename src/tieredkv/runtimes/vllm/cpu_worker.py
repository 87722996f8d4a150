"""Apart from the other, since importing vLLM's worker for CPUs patches torch."""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip (it must come before vLLM's other workers)

from tieredkv.runtimes.vllm.worker import Tiering


class CpuWorker(Tiering, CPUWorker):
    def allowed_bytes(self) -> int:
        return self.requested_cpu_memory
