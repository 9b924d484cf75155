"""Training jobs with one awkward trait each: ``python awkward_jobs.py NAME``. They know nothing of DDP Buckets.

Each prints or saves whatever a profiler could have changed. On the paper GPU values mean nothing, so none are saved.
"""

import atexit
import contextlib
import gc
import hashlib
import io
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

RANK, WORLD_SIZE = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
ON_GPU = "PAPER_GPU_DIR" in os.environ
DEVICE = torch.device("cuda", RANK) if ON_GPU else torch.device("cpu")
#: A few more than the launcher's window needs.
STEPS = 27


def network(layers=3):
    torch.manual_seed(0)
    with DEVICE:
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)), nn.Dropout(0.1))


class Training:
    def __init__(self, layers=3, optimizer=torch.optim.AdamW, wraps=True):
        if ON_GPU:
            torch.cuda.set_device(DEVICE)
        if wraps:
            store = Path(f"../store{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}").resolve()
            dist.init_process_group("nccl" if ON_GPU else "gloo", f"file://{store}", rank=RANK, world_size=WORLD_SIZE)
        self.net = network(layers)
        self.model = DistributedDataParallel(self.net) if wraps else self.net
        self.optimizer = optimizer and optimizer(self.net.parameters(), lr=0.01)
        torch.manual_seed(1 + RANK)
        random.seed(0)

    def backward(self):
        loss = self.model(torch.randn(4, 16, device=DEVICE)).square().mean()
        loss.backward()
        return loss

    def train(self, steps=STEPS, passes=1):
        for _ in range(steps):
            for _ in range(passes):
                self.backward()
            if self.optimizer:
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self

    def save(self, folder="."):
        save_weights(self.net, folder)
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()


def save_weights(net, folder="."):
    """With the state of the random generators."""
    tensors = [torch.get_rng_state(), *(() if ON_GPU else net.state_dict().values())]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()
    Path(folder, f"weights{os.environ.get('LOCAL_RANK', RANK)}").write_text(f"{digest} {random.random()}")


def in_thread(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    thread.join()


def memory_mib(kind):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(kind))


def is_profiled():
    return torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled


def wait_for_any_trace():
    """Where the test expects the early trace, it must be on disk before the job ends itself."""
    deadline_s = time.monotonic() + 60
    while os.environ["TEST_EXPECTS_TRACE"] and not any(Path("logs").glob("*.gz")) and time.monotonic() < deadline_s:
        time.sleep(0.01)


def ordinary():
    Training().train().save()


def step_in_backward():
    job = Training(optimizer=None, wraps=False)
    for parameter in job.net.parameters():
        own = torch.optim.AdamW([parameter])
        parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
        parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.zero_grad())
    job.train().save()


def new_thread_every_three_steps():
    job = Training()
    for _ in range(9):
        in_thread(job.train, 3)
    job.save()


def thread_that_ends_in_a_window():
    job = Training()
    in_thread(job.train, 5)
    job.save()


def is_worker_profiled(_):
    return is_profiled()


def loader_started_in_a_window(context):
    job = Training().train(21)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    print(list(DataLoader(range(2), collate_fn=is_worker_profiled, **options)))
    job.train(6).save()


def forked_workers():
    loader_started_in_a_window("fork")


def spawned_workers():
    loader_started_in_a_window("spawn")


def many_layers_and_passes():
    job = Training(layers=100, optimizer=torch.optim.SGD).train(1)
    before_mib = memory_mib("VmRSS")
    job.train(24, passes=4).save()
    print(memory_mib("VmHWM") - before_mib < 200)


def long_evaluation():
    job = Training(layers=20).train(22)
    before_mib = memory_mib("VmRSS")
    with torch.no_grad():
        for _ in range(3000):
            job.net(torch.ones(4, 16, device=DEVICE))
    job.train(5).save()
    print(memory_mib("VmHWM") - before_mib < 240)


def disk_fills():
    job = Training().train(10)
    wait_for_any_trace()
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    job.train(17).save()


def killed_as_the_window_closes():
    job = Training(layers=30).train(10)
    wait_for_any_trace()
    save_weights(job.train(15).net)
    os.kill(os.getpid(), signal.SIGKILL)


def uploader():
    """It is started in the background, and outlives the job."""
    Path("../uploading").touch()
    time.sleep(600)


def pickles_its_optimizer():
    import cloudpickle

    class Mine(torch.optim.SGD):
        def step(self):
            return super().step()

    job = Training(optimizer=Mine).train(4)
    pickled = cloudpickle.dumps(job.optimizer)
    job.train(23).save()
    sys.modules.update(dict.fromkeys(name for name in list(sys.modules) if name.startswith("ddp_buckets_plugin")))
    copy = pickle.loads(pickled)
    print(type(copy).__name__, copy.step())


def makes_its_folder_first():
    Path("out").mkdir()
    Training().train().save("out")


def makes_its_folder_last():
    job = Training().train()
    time.sleep(0.5)
    Path("out").mkdir()
    job.save("out")


def clears_its_folder():
    Path("out").mkdir()
    job = Training().train(1)
    shutil.rmtree("out")
    Path("out").mkdir()
    job.train().save("out")


def optimizer_for_each_parameter():
    job = Training(layers=50, optimizer=None)
    optimizers = [torch.optim.SGD([parameter], lr=0.01) for parameter in job.net.parameters()]
    for _ in range(STEPS):
        job.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    job.save()


def asks_after_cupti():
    from tests.support.paper_gpu import is_cupti_attached

    job = Training()
    print([job.train(steps) and is_cupti_attached() for steps in (12, 15)])
    job.save()


def many_kernels():
    job, scratch = Training(), torch.ones(4, device=DEVICE)
    for _ in range(STEPS):
        for _ in range(1000):
            scratch.neg_()
        job.train(1)
    job.save()


def survives_running_out_of_memory():
    job = Training().train()
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(1 << 40, device=DEVICE)
    job.save()


def compiled():
    job = Training()
    torch._dynamo.config.error_on_recompile = True
    job.model = torch.compile(job.model, backend="aot_eager")
    job.train().save()
    print(dict(torch._dynamo.utils.counters["stats"]))


def compiled_with_its_optimizer():
    job = Training(optimizer=torch.optim.SGD)
    step = job.optimizer.step
    for compiled in (step, lambda: step()):
        job.optimizer.step = torch.compile(compiled, backend="eager")
        job.train(14)
    job.save()
    print(dict(torch._dynamo.utils.counters["stats"]))


def restarted():
    job = Training().train(9)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        time.sleep(600) if RANK == 0 else sys.exit(3)
    job.train(18).save()


def trainer():
    import transformers as hf

    hf.set_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, **shape))
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (64, 8))]
    arguments = hf.TrainingArguments(
        "out", max_steps=STEPS, use_cpu=True, save_strategy="no", report_to=[], eval_strategy="steps", eval_steps=11
    )
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its speed.
        hf.Trainer(model, arguments, train_dataset=samples, eval_dataset=samples[:8]).train()
    save_weights(model, "out")


def cannot_write_to_logs():
    Training().train().save()
    with contextlib.suppress(PermissionError):
        Path("logs/file").touch()


def range_across_windows():
    job = Training().train(4)
    with contextlib.ExitStack() as ranges:
        for _ in range(2000):
            ranges.enter_context(torch.profiler.record_function("epoch"))
        job.train(17)
        # Anything that writes to the first window's freed events would now write to these.
        canaries = [bytearray(2000) for _ in range(20_000)]
    print(any(canary.count(0) != len(canary) for canary in canaries))
    job.train(6).save()


def signal_handler_raises():
    """The alarm goes off inside the profiler's stop if there is one, and otherwise after the same step."""

    def expire(number, frame):
        raise TimeoutError

    def alarm(*_):
        signal.raise_signal(signal.SIGALRM)

    job = Training().train(24)
    signal.signal(signal.SIGALRM, expire)
    stop = torch.profiler.profile.stop_trace
    torch.profiler.profile.stop_trace = lambda profiler: (stop(profiler), alarm())
    was_profiled = is_profiled()
    try:
        job.train(1)
        was_profiled or alarm()
    except TimeoutError:
        print("out of time")
    job.save()


def profiles_itself_from_the_start():
    with torch.profiler.profile() as profiler:
        job = Training().train()
    print(sum(event.name == "DistributedDataParallel.forward" for event in profiler.events()))
    job.save()


def profiles_another_thread():
    def profile():
        with torch.profiler.profile() as profiler:
            torch.ones(4).neg()
        print(sum(event.name == "aten::neg" for event in profiler.events()))

    job = Training().train(22)
    in_thread(profile)
    job.train(5).save()


def pool_of_threads():
    job, pools = Training(), [ThreadPoolExecutor(1) for _ in range(2)]
    for step in range(STEPS):
        pools[step // 4 % 2].submit(job.train, 1).result()
    job.save()


def daemon_thread_left_in_a_window():
    job, trained = Training(wraps=False), threading.Event()
    threading.Thread(target=lambda: (job.train(22), trained.set(), time.sleep(600)), daemon=True).start()
    trained.wait()
    job.save()


def waits_for_all_threads_and_children():
    job = Training(wraps=False)
    for steps in (4, 3, 18):
        job.train(steps)
        print([thread.name for thread in threading.enumerate()])
        with contextlib.suppress(ChildProcessError):
            print(os.wait())
    job.save()


def warnings_are_errors():
    job = Training()
    warnings.simplefilter("error")
    job.train().save()


def logs_its_stderr():
    with Path("errors.txt").open("w") as log, contextlib.redirect_stderr(log):
        Training().train().save()
        time.sleep(0.5)


def ends_abruptly():
    job = Training().train(10)
    wait_for_any_trace()
    save_weights(job.train(12).net)
    os._exit(5)


def forks_a_child_that_exits_normally():
    job = Training(wraps=False).train(22)
    if os.fork() == 0:
        job.train(4)
        print("child", is_profiled())
        sys.exit(4)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    job.train(5).save()


def collective_in_flight():
    job, work, total = Training(), None, torch.ones(1 << 20)
    group = dist.new_group()
    for _ in range(STEPS):
        job.backward()
        if work:
            work.wait()
        # Rank 1 joins only after rank 0 has finished its step.
        if RANK == 0:
            work = dist.all_reduce(total, group=group, async_op=True)
        job.optimizer.step()
        dist.barrier()
        if RANK == 1:
            work = dist.all_reduce(total, group=group, async_op=True)
    work.wait()
    print(total[0].item() if RANK else "", end="")
    job.save()


def fails_behind_a_stuck_collective():
    _job = Training().train(4)
    if RANK == 0:
        dist.all_reduce(torch.ones(4, device=DEVICE))
        atexit._run_exitfuncs()
        Path("failed").touch()
    while not Path("failed").exists():
        time.sleep(0.05)
    os._exit(1)


def optimizer_with_a_closure():
    job = Training(optimizer=None)
    optimizer = torch.optim.LBFGS(job.net.parameters(), lr=0.01, max_iter=2, history_size=2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    for _ in range(STEPS):
        optimizer.step(lambda: optimizer.zero_grad() or job.backward())
        scheduler.step()
    job.save()


def scrubs_its_surroundings():
    job, folder = Training().train(3), Path.cwd()
    for entry in Path("../tmp").iterdir():
        shutil.rmtree(entry)
    os.environ.clear()
    os.chdir("/")
    gc.freeze()
    job.train().save(folder)


def starts_a_program_in_a_window():
    job = Training().train(22)
    code = "import os; print(len(os.listdir('/proc/self/fd')), os.environ.get('TEARDOWN_CUPTI'))"
    subprocess.run([sys.executable, "-c", code], close_fds=False, check=True)
    job.train(5).save()


def pauses_before_it_trains():
    """An import by another thread could meet one of the script's own, which then finds a module half made."""
    dist.init_process_group("gloo", f"file://{Path('../store').resolve()}", rank=RANK, world_size=WORLD_SIZE)
    dist.new_group([0])
    dist.barrier()
    imported = set(sys.modules)
    time.sleep(3)
    Path(f"imported{RANK}").write_text(str(sorted(sys.modules.keys() - imported)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
