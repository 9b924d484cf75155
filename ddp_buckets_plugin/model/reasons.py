"""Why a figure is unknown, or what it rests on. The analysis picks a code, and its sentence stands here alone."""

from enum import Enum, unique


@unique
class Reason(str, Enum):
    """A member is written as its sentence, in text and in JSON."""

    __str__ = str.__str__

    # What a rank holds
    NESTED_BUCKETS = "The buckets of several wrappers, one around the other."
    VIEWS_NOT_SHOWN = "The trace does not show whether gradients are views of buckets. Add `record(model, optimizer)`."
    SUM_OF_BUCKETS = "The sum of the observed buckets."
    SPARSE_NOT_COUNTED = "Sparse gradients change size with each batch and are not counted as gradients."
    UNUSED_NOT_COUNTED = "Some parameters got no gradient on this rank, and none is counted for them."
    UNKNOWN_TYPE = "A parameter has a type whose size is not known."
    ALL_PARAMETERS = "All parameters, frozen ones too; a tied one counts once."
    ONE_SLOT_EACH = "One slot for each parameter that DDP reduces."
    ZERO_STAGE_UNKNOWN = (
        "With one backward pass in a step, stage 1 with `overlap_comm` makes the same calls as stage 2. With the "
        "default `contiguous_gradients` it also keeps only its shard of the gradients."
    )
    FLAT_PARAMETER = "A trace shows each unit's flat parameter, but not the parameters inside it."
    WHOLE_PARAMETERS = "Every rank holds all the trained parameters."
    WHOLE_GRADIENTS = "Every rank holds all the gradients."
    GRADIENTS_IN_BUFFERS = "The gradients live in the buckets."
    PADDED_BUFFERS = "The gradient buffers, with padding."
    NO_LASTING_BUFFER = "No buffer outlasts the backward pass."
    NO_STEP_SENDS = "The window has no step that sends its gradients. Profile a few whole training steps."
    UNIT_MEMBERS_HIDDEN = "The trace does not show which gradients travel together."
    TRAINED_ONLY = "Covers the trained parameters only: a plain trace does not show frozen ones."
    SEEMS_SHARDED = "The parameters appear to be sharded across ranks, so their shapes do not tell what one rank holds."
    NO_WHOLE_PASS = "The trace does not show the gradients of a whole backward pass. Profile a few training steps."
    NO_PARAMETER_SIZES = (
        "The trace does not show the parameters' sizes. Profile a backward pass with `record_shapes=True`."
    )
    NO_TYPES = "The trace has the parameters' shapes but not their types. Profile with a more recent torch."
    GRADIENTS_ARE_VIEWS = "With `gradient_as_bucket_view=True` the gradients live in the buckets."
    RECORDED_STATE = "The state of the optimizer that the recorder saw."
    NO_BUCKET_MEMORY = "The run does not use DDP's buckets."
    NOT_DDP = "The job does not use `DistributedDataParallel`, so it has no buckets."
    GRADIENTS_APART = "Gradients apart from the buckets, held from the backward pass to `zero_grad`."
    STATE_OF_COPIES = (
        "The optimizer may update float32 copies of the 16-bit weights. Pass it to `record(model, optimizer)`."
    )
    STATE_NOT_DERIVED = "The optimizer's operators do not tell its state. Pass it to `record(model, optimizer)`."
    STATE_NOT_RECORDED = "Optimizer state is not recorded. Pass the optimizer to `record(model, optimizer)`."
    BUCKETS_MAY_BE_LOST = "The trace is cut short, so it may have lost its buckets."
    OFFLOADED = "The optimizer runs on the host, so what it updates is kept there and not on the GPU."
    NOTHING_TO_UPDATE = "The optimizer has no parameter to update on this rank."
    CPU_TOTALS = (
        "On the CPU the profiler's counter has only the blocks that were allocated while profiling. The peak adds the "
        "parameters, buckets and optimizer state to it."
    )
    AMBIGUOUS_PIDS = (
        "Its process ids fit ranks on several hosts, so none is attributed. Name it `nvidia-smi.<host>.txt`."
    )
    CONTEXTS_NOT_RECORDED = (
        "Idle contexts are not recorded. Save `nvidia-smi > nvidia-smi.txt` in the run's folder while the job "
        "runs, or add `record(model, optimizer)`."
    )
    PID_NOT_LISTED = "The list of processes lacks the rank's process id. In a container, start that with `--pid=host`."
    CONTEXTS_NOT_RECORDED_ON_ROCM = (
        "Idle contexts are not recorded. On ROCm, save `amd-smi process > amd-smi.txt` in the run's folder "
        "while the job runs."
    )
    NO_GPU = "The traces show no use of a GPU."
    NO_ALLOCATOR_EVENTS = "The trace has no allocator events. Profile with `profile_memory=True`."
    PEAK_OF_WINDOW = (
        "The allocator's peak covers the profiled window. Start-up can peak higher, and even equal steps differ a "
        "little, as a cached block can be up to 1 MiB larger than its tensor."
    )
    PEAK_SINCE_START = "The allocator's peak covers the time from the start to the record."
    BUCKETS_OF_ONE_RANK = "It takes the bucket sizes of two ranks or more."
    GROWTH_NEEDS_STEPS = "Growth is judged on a trace of three steady steps or more."
    NO_ALLOCATOR_TOTALS = (
        "The trace has no allocator totals for the rank's device. Profile with `profile_memory=True` on a current "
        "PyTorch, or add `record(model, optimizer)`."
    )
    NO_RESERVED = "This allocator does not report reserved memory."
    CURVE_IS_RELATIVE = "This trace has no totals, so the curve shows the bytes above the window's lowest point."
    CURVE_ENDS_EARLY = "The trace is cut short, so the curve may end early."
    ALL_TENSORS = "All the tensors of the process: the model, its state and the batch."
    CACHE_UNUSED = "Reserved by the allocator and not in use."
    OWN_CONTEXT = "Its CUDA context, NCCL and other libraries."
    NOT_IN_MESSAGE = "What the message does not list: the driver's own memory, contexts or other processes."
    PROCESS_NOT_IDENTIFIED = "The rank's process was not identified, so the rest of the card's memory cannot be split."
    BEYOND_PROCESSES = "In use on the card beyond its listed processes: the driver's own memory, or hidden processes."
    REST_OF_PEAK = "The rest of the allocator's peak. To split it, profile with `profile_memory=True`."
    TENSORS_EXCEED_PEAK = "The known tensors exceed the allocator's peak, so they were not all on this GPU at once."
    REST_OF_PROCESS = "The rest of the rank's process and card. To split it, profile with `profile_memory=True`."
    LISTING_OF_ANOTHER_TIME = (
        "The list of processes shows less for this rank than its trace does, so it is from another time."
    )
    CACHE_BEYOND_PEAK = "Reserved by the allocator beyond its peak."
    SNAPSHOT_HAS_NO_KINDS = "A snapshot does not show which tensors are parameters. Profile with `record_shapes=True`."
    PEAK_OF_HISTORY = "The peak is that of the snapshot's history, with sizes as requested and kinds told by stack."
    SNAPSHOT_WITHOUT_HISTORY = (
        "The snapshot has no history, so it shows one moment and no peak. Call "
        "`torch.cuda.memory._record_memory_history()` before training."
    )

    # The layout
    NO_BACKWARD_PASS = "The window has no backward pass. Profile whole training steps, with `ProfilerActivity.CPU` on."
    NOTHING_ACCUMULATES = "No backward pass of the window accumulates a gradient, so DDP sends no bucket."
    BUCKETS_SKIPPED = (
        "Only the buckets that were sent are known. Those that hold unused parameters were skipped "
        "(`skip_all_reduce_unused_params`), and the trace does not show them. Add `record(ddp_model)` to the training "
        "script to get the reducer's own layout."
    )
    EVENTS_MISSING = "Events are missing from the trace, so its backward passes cannot be followed."
    PYTHON_REDUCER = "Each gradient is all-reduced on its own, as DDP's Python reducer does, so there are no buckets."
    HOOK_CHANGES_SIZES = (
        "The all-reduces do not add up to the gradients, so a comm hook is changing what is sent. Add "
        "`record(ddp_model)` to the training script to get the reducer's own layout."
    )
    BEFORE_REBUILD = (
        "The window ends before DDP rebuilds its buckets, so it shows only the first layout. Profile from the fourth "
        "iteration on, for example with `schedule(wait=1, warmup=2, active=3)`."
    )
    CUT_BEFORE_PASS = "The trace is cut off before a whole backward pass."
    UPDATES_WITHOUT_SENDING = "The optimizer steps in the window, but DDP sends no gradients, so no bucket shows."
    EVENTS_WITHOUT_TOTALS = (
        "The PyTorch that wrote this trace left the allocator's totals out of its memory events. Use a current one."
    )
    LINK_NEEDS_RANKS = (
        "Without every rank's trace, transfers cannot be told from waiting, so the link's speed is unknown. Profile "
        "every rank, save a link test with the run, or give the speed."
    )
    NO_PASS_SENDS = (
        "No backward pass in the window sent its gradients, as happens under `no_sync()`. Profile a window that "
        "includes an optimizer step."
    )
    HOOK_SPLITS = "A comm hook sends each bucket in several smaller all-reduces. Sizes are those of the buffers."
    ONE_OF_NESTED_WRAPPERS = "This is one wrapper's layout. The model has several, and each sends its own copy."
    SPARSE_BUCKET = "A sparse bucket is shown at its dense size. Only the rows that have a gradient are sent."
    WRAPPERS_TOLD_APART = (
        "The step has several DDP wrappers. A trace does not label them, so they were told apart by the order and "
        "sizes of their buckets."
    )
    MEMBERS_FROM_SUMS = "The sizes are measured, but which parameters fill each bucket was worked out from their sums."
    MAY_BE_FIRST_ITERATION = (
        "If this window is the job's first iteration, its single bucket is not the layout that DDP keeps. Profile from "
        "the fourth iteration on to be sure."
    )
    LAYOUT_FROM_READY_ORDER = (
        "The reducer had not reported its buckets yet; they follow from the recorded ready order by DDP's rule."
    )
    SIZES_FROM_ALLOCATIONS = "The sizes are those of the allocations made while the buckets were rebuilt."
    HOOK_COMPRESSES = "A comm hook compresses the buckets. Sizes are those of the buffers; fewer bytes are sent."
    BUCKET_WITHOUT_SIZE = "The trace does not give the size of every bucket. Profile with `record_shapes=True`."
    DEFINITION_ORDER_HIDDEN = (
        "With `find_unused_parameters` DDP takes the parameters in definition order, which a trace does not show under "
        "`gradient_as_bucket_view`. Add `record(ddp_model)` to the training script to get the reducer's own layout."
    )
    BUCKET_MEMBERS_HIDDEN = (
        "The trace does not show which gradients each bucket holds. Add `record(ddp_model)` to the training script to "
        "get the reducer's own layout."
    )
    NO_SHAPES = "The trace has no tensor shapes, so the parameters are unknown. Profile with `record_shapes=True`."
    NO_NAMES = "A trace has shapes but no parameter names. Add `record(ddp_model)` to the training script."

    # Time and communication
    TRUNCATED = "The trace is cut short or lacks events, so its timings cannot be trusted."
    NO_KERNELS = "The trace lacks the kernels to time this. Profile with `ProfilerActivity.CUDA` among the activities."
    ONE_SIDED = "A sender returns once its data is buffered, so the rate needs the traces of the ranks that receive it."
    GROUP_OF_ONE = "The group has one rank, so nothing is sent."
    TRANSFER_EXCEEDS_LATENCY = (
        "Transfer exceeds latency because a sender returns early, and its data is timed to its arrival."
    )
    RATE_OF_SOME_CALLS = "Bandwidth is that of the calls that have a size and were timed on the most ranks."
    RATE_OF_GATHERED = "Bandwidth counts the gathered result, as nccl-tests does; the size is this rank's piece of it."
    CALL_WITHOUT_SIZE = "The trace does not give the size of every call of this kind."
    NO_SIZES = "The trace has no sizes. Profile with `record_shapes=True`."
    NO_DATA = "These calls carry no data."
    NO_COMMUNICATION = "The traces hold no communication between ranks."
    NO_STEP_COMMUNICATES = "No steady step communicates."
    NO_TRACE = "The run has no trace, so nothing is known of its steps."
    WAIT_NEEDS_RANKS = (
        "Waiting shows only against the other ranks' calls. Put every rank's trace of the same steps in the run's "
        "folder."
    )
    GPU_ONLY = "The trace has kernels but no operators. Profile with `ProfilerActivity.CPU` among the activities too."
    NO_STEPS = "The trace has no steps. Call the profiler's `step()` once in each iteration."
    NO_KNOWN_COMMUNICATION = "The trace holds no communication of a kind that is known."
    NO_SHARED_COLLECTIVE = "The ranks share no timed collective in this window."
    ONE_RANK = "The run has one rank, so nobody waits."
    ARRIVALS_NEED_RANKS = (
        "This takes the whole traces of at least two ranks. Put every rank's trace in the run's folder."
    )
    SAMPLE_OF_RANKS = "These are the latest ranks, and a sample of the rest."
    OWN_CLOCKS = "The ranks share no collective, so they are placed by their own clocks, which may disagree."
    CALLS_NOT_DRAWN = "Some of the step's calls are not drawn, for lack of a kernel in the trace."
    LONGEST_CALLS_DRAWN = "The step has too many calls to draw, so these are the longest."
    WAIT_NOT_DRAWN = "Without every rank's trace, waiting cannot be told from transfer."
    NO_TIMED_RANK = "No rank has timed steps."

    # The job's split
    AXES_UNCLEAR = (
        "The ranks exchange activations, but the traces do not show which of them work on the same samples. Profile "
        "every rank, with `record_shapes=True`."
    )
    AXES_NEED_TRAINING = "The window has no backward pass, and only that shows what each group of ranks is for."
    PASSES_OF_PARTS = (
        "The rank runs several stages, or cuts its backward passes in two, so no pass shows all parameters."
    )
    BUCKETS_OF_ONE_STAGE = "The buckets shown are those of another stage of the pipeline."
    SILENT_AXIS = "A group is named for tensor or pipeline parallelism, but the trace shows no layer that uses it."
    CONTEXT_PARALLEL = "Under context parallelism each rank takes a part of every sample, which is not worked out."

    # Plans
    NO_STEADY_PASS = "The window has no steady backward pass with ready times. Profile a few steps after the third."
    NO_LINK = "The run has no timed transfer to learn the link's speed from. Give that speed (`--link-gbit`)."
    CAP_SPLITS_GRAPH = (
        "Under `torch.compile` the cap also decides where the graph is split, which moves the gradients' ready times. "
        "Time each cap and use `ddp-buckets compare`."
    )
    SUBGROUPS = (
        "Much of the run's traffic stays within smaller groups, and a trace does not say which of them would grow."
    )
    VIEWS_UNKNOWN = "The trace does not tell whether the run uses bucket views; the recorder does."
    TIMES_INCOMPLETE = "The trace was cut short, so its times are incomplete. Profile the job again."
    NOT_READY_AS_UNDER_DDP = (
        "The job shares its work between devices without DDP, so its gradients are not ready when they would be under "
        "DDP. Plan from a trace of one GPU."
    )
    HOOK_NOT_MODELLED = (
        "A comm hook such as PowerSGD transforms the buckets before it sends them, which the replay does not model. "
        "Time each setting and use `ddp-buckets compare`."
    )
    SKIPPING_NOT_MODELLED = (
        "Some buckets were not sent, and with another cap others would be skipped. Time each cap and use `ddp-buckets "
        "compare`."
    )
    SPARSE_NOT_MODELLED = (
        "The trace does not say how many bytes a sparse gradient sends, and its transfer holds up the others."
    )
    REBUILT_AGAIN = (
        "The buckets are rebuilt again and again, so there is no steady step to replay. Wrap the model once."
    )
    HOST_TIMES_ONLY = (
        "The trace has no GPU kernels, and the host's times only show when work was queued. Add "
        "`ProfilerActivity.CUDA` to the profiler's activities."
    )
    REPLAY_MISSES = (
        "A replay of the run's own settings misses the last bucket's arrival by a large part of the step. Something "
        "besides size and ready time decides when buckets arrive, such as other traffic, a busy host or a rank whose "
        "trace is missing."
    )
    PEAK_NEEDS_EVENTS = "Predicting the peak takes a trace with `profile_memory=True` and `record_shapes=True`."
    STATE_UNKNOWN = (
        "The trace does not tell the size of the optimizer's state. Pass the optimizer to `record(model, optimizer)`."
    )
    NO_BATCH_SIZE = "The trace does not show the batch size. Profile with `record_shapes=True`, or use the recorder."
    DIVISION_UNKNOWN = "The trace does not show how this job would divide its work among other ranks."
    SHARDS_OVER_PART = (
        "The job shards over a part of its ranks, and a trace does not say which of its groups would grow."
    )
    NOT_WHOLE_REPLICAS = (
        "Only the data-parallel size is planned, so the ranks must be a multiple of the tensor size times the "
        "pipeline size."
    )
    REPLICAS_NEED_SIZES = (
        "Only the data-parallel size is planned. This run has one replica, and its trace does not show the gradients "
        "that more replicas would exchange. Profile with `record_shapes=True`, or run two replicas."
    )
    REPLICAS_ADD_MEMORY = "This run has one replica. What more of them add to memory depends on how they are joined."
    SPLIT_KEEPS_STRATEGY = "Under tensor or pipeline parallelism only the data-parallel size is planned."
    NO_WORLD_SIZE = "The trace does not say how many ranks the job has. Profile it with a more recent torch."
    CANNOT_CHANGE_STRATEGY = (
        "Other strategies are planned from a trace of DDP or of one process, with `record_shapes=True`."
    )
    NO_STEADY_STEP = "The window has no steady step. Profile a few steps after the third."
    NO_COMPUTE_TIME = (
        "The trace does not time the passes of a steady step, so their time under other settings is unknown."
    )
    GATHERED_SAMPLES_GROW = "The ranks exchange their samples' features, so the peak changes with the number of ranks."
    ACTIVATIONS_TRAVEL = "The ranks exchange activations, so the time of other passes does not follow from the kernels."
    FASTER_IN_16_BITS = "The step should be shorter with autocast, but the run's kernels do not tell by how much."
    SLOWER_IN_32_BITS = "The step will be longer without autocast, but the run's kernels do not tell by how much."
    ATTENTION_UNTIMED = (
        "The step will be longer with a longer sequence and shorter with a shorter one, but one length does not tell "
        "how attention's time follows it."
    )
    HIDING_UNTIMED = (
        "The step waits much for calls that are not replayed, and the trace does not tell how much of them other "
        "passes would hide. Fewer, larger passes hide more."
    )
    HOST_SETS_PACE = (
        "The host may set the step's pace, so it does not follow from the kernels. Checkpointing, "
        "sharding and more passes each slow the host down, and a larger batch does not."
    )
    STATE_AT_CRASH = "What a whole step needs, by the model and the optimizer that the launcher found at the crash."
    NO_WHOLE_STEP = "The window holds no backward pass. Profile a whole training step."
    NOTHING_GROWS = "No block in the trace is seen to grow with the batch. Profile a whole training step."
    NO_LENGTH = "The model's input is no batch of sequences, or the trace does not show it, so it has no length."
    NO_CARD = "The run shows no GPU of known size, so nothing says what would fit. Give that size (`--memory-gib`)."
    GRAPHS_HIDE_BLOCKS = (
        "The job replays CUDA graphs, whose blocks a trace does not show. The launcher records them if the job "
        "captures them in its first steps, and keeps no memory history of its own."
    )
    GRAPHS_FIX_SETTINGS = (
        "Under CUDA graphs only the batch is planned. For other settings, profile the job without them: under "
        '`torch.compile`, without `mode="reduce-overhead"`.'
    )
    OPERATORS_HIDDEN = (
        "Checkpointing and another precision are planned from the model's own operators, which a compiled model "
        "or an old torch does not show. Profile it without `torch.compile`."
    )
    NO_LAYERS = "No module with several operators repeats in the forward pass, so there is no layer to checkpoint."
    RECOMPUTATION_UNMATCHED = "What the checkpoints recompute differs from the forward pass, so they cannot be undone."
    PRECISION_ONLY_REPLICATED = "Another precision is planned only for a job on GPUs whose parameters are not sharded."
    PASSES_OVERLAP = "The job's passes differ or overlap, so their number cannot be changed in a plan."
    OTHER_ALLOCATOR = "The job's allocator has settings that are not replayed, so nothing is promised to fit."
    MEMORY_GROWS = "Memory grows with every step, so no batch fits for good. Stop that first."
    OUTGREW_TRACE = "A later step ran out of memory, so the traced ones do not tell which batch fits."
    SEVERAL_MODELS = "The job runs backward passes of several models, and the trace does not tell how to shard them."
    SHARED_SAMPLES = (
        "Under tensor or pipeline parallelism several ranks work on the same samples, so no split is worked out."
    )
    STRATEGY_HAS_NO_SPLIT = (
        "An uneven split is worked out only for DDP, FSDP and `nn.DataParallel`, and the trace shows none of them."
    )
    SPLIT_NEEDS_RANKS = "A split needs the speed of every rank, and some have no trace."
    ONE_DEVICE = "The run has only one device, so there is nothing to split."
    ALL_TO_ALL = "The ranks exchange activations with all-to-all, so a rank's work does not follow its own batch size."
    NO_READABLE_TRACE = "No trace of this run could be read."
    REPLAYED = "A replay, not a measurement. It ends when the optimizer can start."
