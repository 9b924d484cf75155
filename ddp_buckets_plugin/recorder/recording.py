"""The recorder: it watches training, and writes what it knows into each profiler window as the window closes.

It observes through torch's classes, not through hooks on the model, so a copy or a pickle of the model holds nothing
of ours.
"""

import functools
import os
import socket
import weakref
from collections import Counter
from math import isfinite
from types import ModuleType
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddp_buckets_plugin.model.record import RECORD_KEY, FirstBlocks, Record, RecordedWrapper
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.clock import process_clock
from ddp_buckets_plugin.recorder.commit import script_commit
from ddp_buckets_plugin.recorder.frameworks import driving_framework
from ddp_buckets_plugin.recorder.gaps import Gaps
from ddp_buckets_plugin.recorder.gpus import current_device, process_contexts, read_gpus, working_device
from ddp_buckets_plugin.recorder.optimizers import OptimizerWatch, holds_flat_shards, inner_optimizer, parameters_of
from ddp_buckets_plugin.recorder.patching import after_import
from ddp_buckets_plugin.recorder.step_times import process_step_timer
from ddp_buckets_plugin.recorder.tensors import tensors_in
from ddp_buckets_plugin.recorder.trained import count_frozen_bytes, describe_trained
from ddp_buckets_plugin.recorder.wrapper import WrapperWatch
from ddp_buckets_plugin.records.codec import encode_record

#: Settled training looks for new CUDA contexts each time that its count of steps has grown by one part in this many.
_POLL_PARTS = 8
#: The modules of local SGD, each with the class and the method that a script calls in every step.
_AVERAGERS = {
    "torch.distributed.algorithms.model_averaging.averagers": ("PeriodicModelAverager", "average_parameters"),
    "torch.distributed.algorithms.model_averaging.hierarchical_model_averager": (
        "HierarchicalModelAverager",
        "average_parameters",
    ),
    "accelerate.local_sgd": ("LocalSGD", "step"),
}
#: The only environment variables that are recorded. None of them holds a secret, a path or an address.
RECORDED_VARIABLES = (
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_VISIBLE_DEVICES",
    "DDP_DISABLE_COMM_MEM",
    "DDP_SET_LAST_BUCKET_CAP",
    "HIP_VISIBLE_DEVICES",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_IB_DISABLE",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NET_GDR_LEVEL",
    "NCCL_NSOCKS_PERTHREAD",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_PROTO",
    "NCCL_SHM_DISABLE",
    "NCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_NTHREADS",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "ROCR_VISIBLE_DEVICES",
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCH_NCCL_BLOCKING_WAIT",
)


class Recorder:
    def __init__(self) -> None:
        self.gaps = Gaps()
        self.contexts = process_contexts()
        self._clock = process_clock()
        self._step_times = process_step_timer()
        #: Read once, since the checkout may move on while the job runs.
        self._commit = script_commit()
        #: The device of a model that was passed to ``record`` without a wrapper.
        self._bare_device: torch.device | None = None
        self._wrappers: list[WrapperWatch] = []
        #: By the ``id`` of the optimizer that holds the state.
        self._optimizers: dict[int, OptimizerWatch] = {}
        #: The step in which the latest of them appeared, and the next in which their state is measured.
        self._optimizers_since = self._measure_at = 0
        self._framework: str | None = None
        self._has_averager = False
        #: Every wrapper built since the recorder started, including those that the script bypasses.
        self._built: list[weakref.ref[DistributedDataParallel]] = []
        #: Whether there is one wrapper, whose layout is known. Outside a window, only the clock then counts its passes.
        self._is_settled = False
        #: The clock's passes that are no iterations: those from before the recorder started, and of other wrappers.
        self._other_passes = self._clock.passes
        self._batch_sizes: Counter[int] = Counter()
        #: Of the first passes, and of those in a window.
        self.latest_batch_size: int | None = None
        self._sample_shape: tuple[int, ...] = ()
        #: The launcher's, for a job with CUDA graphs.
        self.first_blocks: FirstBlocks | None = None
        #: The training thread's current GPU, noted as it trains.
        self._current_device: int | None = None
        #: What the launcher has said of the window that is about to close.
        self._can_read_weights = True
        self._window_gaps: tuple[str, ...] = ()
        self._last_written: dict[str, str] = {}

    def install(self) -> None:
        with self.gaps.attempt("anything in the trace"):
            internals.before_profiler_stops(self._write)
            internals.supply_python_export(self._last_written)
        with self.gaps.attempt("forward passes"):
            internals.call_before(DistributedDataParallel, "__init__", lambda args, _: self.note_built(args[0]))
        for name in _AVERAGERS:
            after_import(name, self._watch_averager)
        self._clock.on_due_forward.append(self._before_forward)
        self._clock.on_new_optimizer.append(self.watch_optimizer)
        self._clock.on_due_step.append(self._step_ended)
        self._clock.wake_at(0)
        with self.gaps.attempt("the time of unprofiled steps"):
            self._step_times.install()

    @property
    def _iteration(self) -> int:
        return self._clock.passes - self._other_passes

    @property
    def model_device(self) -> int | None:
        devices = [watch.device for watch in self._wrappers] or [watch.device for watch in self._optimizers.values()]
        # Before its first pass, a wrapper is not watched yet.
        devices = devices or [ddp.device for kept in self._built if (ddp := kept()) and hasattr(ddp, "device")]
        return next((device.index for device in devices if device.type == "cuda"), None)

    @property
    def known_wrappers(self) -> list[RecordedWrapper]:
        """As last read, so that any thread may ask while training waits."""
        return [watch.described for watch in self._current_wrappers()]

    def prepare_for_stop(self, can_read_weights: bool, cut_reason: str | None) -> None:
        """The weights cannot be compared in the middle of a step, or read from a GPU that is stuck."""
        self._can_read_weights = can_read_weights
        self._window_gaps = (f"The window ended early: {cut_reason}.",) if cut_reason else ()

    def note_built(self, ddp: DistributedDataParallel) -> None:
        self._built = [*(kept for kept in self._built if kept() is not None), weakref.ref(ddp)]

    def watch_model(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"expected a module, not {type(model).__name__}")
        # Looking inside finds the wrapper under `torch.compile`'s, under a framework's, and under another wrapper.
        wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        if not wrappers:
            self._bare_device = working_device(model.parameters())
            self._poll_contexts()
        for ddp in reversed(wrappers):
            self._watch_wrapper(ddp)

    def watch_optimizer(self, outermost: Optimizer) -> None:
        with self.gaps.attempt("the optimizer"):
            optimizer = inner_optimizer(outermost)
            watch = self._optimizers.get(id(optimizer))
            if watch is None or watch.optimizer() is not optimizer:
                device = self._wrappers[-1].device if self._wrappers else self._bare_device
                watch = OptimizerWatch(optimizer, device or working_device(parameters_of(optimizer)))
                self._optimizers[id(optimizer)] = watch
                self._optimizers_since, self._measure_at = self._clock.steps, 0
                self._clock.wake_at(0)
            if outermost is not optimizer:
                watch.outermost = weakref.ref(outermost)

    def snapshot(self) -> Record:
        # The replay of a whole step calls no wrapper.
        captured_size = self.latest_batch_size if self.first_blocks else None
        record = Record(
            torch_version=str(torch.__version__),
            host=socket.gethostname(),
            pid=os.getpid(),
            wrappers=tuple(watch.describe() for watch in self._current_wrappers()),
            batch_size=max(self._batch_sizes, key=lambda size: (self._batch_sizes[size], size), default=captured_size),
            iteration=self._iteration,
            model_device=self.model_device,
            environment=recorded_environment(),
            unprofiled_step_us=self._step_times.median_us,
            unprofiled_steps=self._step_times.count,
            commit=self._commit,
            framework=self._framework,
            cpu_wait_pct=self._step_times.cpu_wait_pct,
            has_averager=self._has_averager,
            first_blocks=self.first_blocks,
            sample_shape=self._sample_shape,
        )
        if self._optimizers:
            with self.gaps.attempt("the optimizer"):
                names = " + ".join(dict.fromkeys(watch.name for watch in self._optimizers.values()))
                state_bytes = sum(watch.state_bytes() for watch in self._optimizers.values())
                record = replace(record, optimizer=names, optimizer_bytes=state_bytes)
        self._poll_contexts()
        with self.gaps.attempt("the GPUs"):
            device = current_device() if self._current_device is None else self._current_device
            record = replace(record, gpus=read_gpus(self.contexts, self.gaps), current_device=device)
        # Last, so that the allocator's figures are the job's own.
        with self.gaps.attempt("the weights' fingerprints"):
            record = self._with_trained(record)
        return replace(record, gaps=(*self.gaps.sentences, *self._window_gaps))

    def _with_trained(self, record: Record) -> Record:
        optimizers = [each for watch in self._optimizers.values() if (each := watch.outermost() or watch.optimizer())]
        known = (reference() for reference in (*self._built, *(watch.ddp for watch in self._wrappers)))
        # A constructor that failed leaves a wrapper without a module.
        wrappers = dict.fromkeys(ddp for ddp in known if ddp is not None and hasattr(ddp, "module"))
        rates = (group.get("lr") for optimizer in optimizers for group in optimizer.param_groups)
        is_sharded = not wrappers and any(map(holds_flat_shards, optimizers))
        has_fingerprints = self._can_read_weights and not is_sharded
        trained = describe_trained(optimizers, wrappers, self._wrappers, has_fingerprints) if optimizers else ()
        if optimizers and not (wrappers or is_sharded):
            device = next(iter(self._optimizers.values())).device
            record = replace(record, frozen_bytes=count_frozen_bytes(optimizers, device))
        return replace(
            record,
            trained=trained,
            optimizer_steps=self._clock.updates,
            learning_rates=tuple(float(rate) for rate in rates if isinstance(rate, int | float) and isfinite(rate)),
        )

    def _write(self) -> None:
        with self.gaps.attempt("anything in the trace"):
            if internals.is_profiling():
                self._last_written[RECORD_KEY] = encode_record(self.snapshot())
                self._batch_sizes.clear()
                internals.add_trace_metadata(RECORD_KEY, self._last_written[RECORD_KEY])
        self.prepare_for_stop(can_read_weights=True, cut_reason=None)

    def _watch_averager(self, module: ModuleType) -> None:
        kind, method = _AVERAGERS[module.__name__]
        with self.gaps.attempt("local SGD"):
            internals.call_before(getattr(module, kind), method, lambda *_: setattr(self, "_has_averager", True))

    def _watch_wrapper(self, ddp: DistributedDataParallel) -> WrapperWatch:
        watch = next((watch for watch in self._wrappers if watch.ddp() is ddp), None)
        if watch is None:
            watch = WrapperWatch(ddp, self.gaps)
            self._wrappers = [*(kept for kept in self._wrappers if kept.ddp() is not None), watch]
            self._is_settled = False
            self._clock.wake_at(0)
            self._poll_contexts()
        return watch

    def _current_wrappers(self) -> list[WrapperWatch]:
        """Return the wrappers that have run, except any that a later one replaced. If none has run, return all."""
        ran = [watch for watch in self._wrappers if watch.first_pass]
        newest = max((watch.first_pass or 0 for watch in ran), default=0)
        return [watch for watch in ran if watch.ddp() is not None or watch.last_pass >= newest] or self._wrappers

    def _poll_contexts(self) -> None:
        with self.gaps.attempt("the GPUs"):
            done = self._iteration or self._clock.steps
            self.contexts.poll("training" if done else "startup", done)

    def _note_current_device(self) -> None:
        with self.gaps.attempt("the GPUs"):
            self._current_device = current_device()

    def _before_forward(self, _: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ddp, is_training = args[0], torch.is_grad_enabled()
        if self._is_settled and self._wrappers[0].ddp() is ddp and not internals.may_be_profiling():
            return
        self._other_passes += is_training
        with self.gaps.attempt("forward passes"):
            watch = self._watch_wrapper(ddp)
            if not is_training:
                return
            watch.before_forward(ddp, self._clock.passes)
            self._is_settled = watch.has_settled and len(self._wrappers) == 1
            if watch is next(leader for leader in self._wrappers if leader.first_pass and leader.ddp() is not None):
                self._count_iteration(ddp.dim, (args[1:], kwargs))

    def _count_iteration(self, batch_dimension: int, inputs: object) -> None:
        self._poll_contexts()
        self._note_current_device()
        self._other_passes -= 1
        batch = next((tensor for tensor in tensors_in(inputs) if tensor.dim() > batch_dimension), None)
        if batch is not None and not batch.is_nested:
            self.latest_batch_size = batch.shape[batch_dimension]
            self._sample_shape = tuple(size for at, size in enumerate(batch.shape) if at != batch_dimension)
            if internals.is_profiling():
                self._batch_sizes[self.latest_batch_size] += 1

    def _step_ended(self) -> None:
        steps = self._clock.steps
        if not self._wrappers or self._is_settled:
            self._poll_contexts()
        if not self._wrappers:
            self._note_current_device()
        if steps >= self._measure_at:
            # After 1, 8, 64 steps and so on, which soon costs nothing.
            self._measure_at = steps + 7 * max(steps - self._optimizers_since, 0)
            with self.gaps.attempt("the optimizer"):
                self._framework = driving_framework()
                self._optimizers = {key: watch for key, watch in self._optimizers.items() if watch.optimizer()}
                for watch in self._optimizers.values():
                    watch.measure()
        hears_passes = self._wrappers and (self._step_times.may_be_engaged or not self._is_settled)
        self._clock.wake_at(steps if hears_passes else min(steps + 1 + steps // _POLL_PARTS, self._measure_at))


def record(ddp_model: torch.nn.Module, optimizer: Optimizer | None = None) -> None:
    """Add a record of this job to every profiler trace that the process writes from now on.

    ``ddp_model`` is the ``DistributedDataParallel``, compiled or not, or the model of a job that keeps its ranks in
    step some other way. Any other wrapper or optimizer is added when it first runs. This never raises: a failure is
    logged, and noted in the record.
    """
    recorder = process_recorder()
    with recorder.gaps.attempt("the model"):
        recorder.watch_model(ddp_model)
    if optimizer is not None:
        recorder.watch_optimizer(optimizer)


@functools.cache
def process_recorder() -> "Recorder":
    recorder = Recorder()
    recorder.install()
    return recorder


def recorded_environment() -> dict[str, str]:
    # Bytes that are not UTF-8 reach Python as lone surrogates, which protobuf refuses.
    return {
        name: os.environ[name].encode(errors="replace").decode() for name in RECORDED_VARIABLES if name in os.environ
    }
