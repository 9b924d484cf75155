"""The bucket layout, observed and predicted."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.reduction import Split
from ddp_buckets_plugin.schema.statistics import Source

#: "exact": predicted from a cap that did not come from the layout. "consistent": the cap was inferred from it.
Agreement = Literal["exact", "consistent", "mismatch", "unknown"]


class Parameter(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str | None
    shape: tuple[int, ...]
    bytes: int | None
    #: The owning module's class and counter, from Python stacks.
    module: str | None = None
    unused: bool = False


class Bucket(Struct, frozen=True, kw_only=True):
    bytes: int | None
    dtype: str | None
    parameters: tuple[Parameter, ...]
    parameter_count: int | None = None
    wrapper: int = 0
    #: What was sent, which differs from ``bytes`` under a compressing hook.
    wire_bytes: int | None = None
    limit_bytes: int | None = None
    closed_by: Literal["limit", "first_limit", "end", "sparse"] | None = None
    #: Why it closed, as a sentence.
    reason: str | None = None
    #: For an observed bucket, whether the predicted one at the same position equals it.
    as_predicted: bool | None = None
    #: For a unit of FSDP2, its module.
    name: str | None = None

    @property
    def is_compressed(self) -> bool:
        """A frozen unit sends no gradients at all, which does not count."""
        return self.wire_bytes not in (None, 0, self.bytes)


class Cap(Struct, frozen=True, kw_only=True):
    """One value has equal bounds. An inferred cap is above ``low_mb`` and at most ``high_mb``, if there is one."""

    source: Literal["recorded", "given", "default", "inferred"] | None = None
    low_mb: float | None = None
    high_mb: float | None = None
    #: The value that the prediction uses: for an inferred cap, the roundest one in the interval.
    assumed_mb: float | None = None
    #: The limit of the first bucket where that is not the cap.
    first_limit_bytes: int | None = None
    #: The limit of each bucket in turn. The last one repeats.
    limits_bytes: tuple[int, ...] = ()
    #: In a few words, such as "cap 25 MiB, first bucket 1 MiB (DDP's default)".
    description: str | None = None


class Rebuilds(Struct, frozen=True, kw_only=True):
    """What the window shows of wrappers being built and of their buckets being rebuilt."""

    count: int = 0
    steps: tuple[int, ...] = ()
    wrappers_built: int = 0
    #: Whether each new wrapper goes around the last one, so that the all-reduces multiply.
    nested: bool = False
    #: The most wrappers around one another.
    nesting: int = 1
    #: Whether they recur step after step.
    repeated: bool = False
    lost_us_per_step: float | None = None


class Buckets(Struct, frozen=True, kw_only=True):
    """What the job's strategy sends as one: DDP's buckets, a sharded strategy's units, or a script's own calls."""

    #: The strategy's word for one.
    noun: str = "bucket"
    #: What is sent, as a sentence.
    summary: str = ""
    observed: tuple[Bucket, ...] = ()
    #: For a script's own calls, the buckets that DDP would make.
    predicted: tuple[Bucket, ...] = ()
    #: That of the largest wrapper, and by their numbers those of the wrappers that have another.
    cap: Cap = Cap()
    wrapper_caps: dict[int, Cap] = {}
    agreement: Agreement = "unknown"
    #: How a sentence says that. None where it is unknown, or would reassure although gradients are unaccounted for.
    agreement_words: str | None = None
    #: The layout before the rebuild, where the window includes it.
    first_iteration: tuple[Bucket, ...] = ()
    #: The rank whose trace the layout was read from.
    rank: int | None = None
    total_bytes: int | None = None
    #: The dense gradients of parameters that DDP does not hold.
    outside_bytes: int | None = None
    wrappers: int = 0
    rebuilds: Rebuilds = Rebuilds()
    #: Backward passes in each optimizer step that sent their buckets.
    syncs_per_step: int | None = None
    #: What all but the last of those passes cost in each step.
    redundant_bytes: int | None = None
    redundant_us: float | None = None
    #: Host time of the search for unused parameters in each step, and how many it finds.
    unused_search_us: float | None = None
    unused_parameters: int | None = None
    #: What a reader should know about how this layout was worked out.
    notes: tuple[str, ...] = ()
    sources: dict[str, Source] = {}
    unknown: dict[str, str] = {}


class Sharding(Struct, frozen=True, kw_only=True):
    """How a job shares its state out among the ranks."""

    #: As sentences name it, such as "DeepSpeed ZeRO 2".
    name: str
    #: The ranks that share one copy of the state, and how many such copies there are.
    ranks: int | None
    replicas: int | None
    splits: tuple[Split, ...]
    summary: str = ""
    #: How it makes its units or shares, as a sentence.
    rule: str
    #: What the backward passes of a step gather again.
    regathered_bytes: int = 0
    #: Under ``ZeroRedundancyOptimizer``, the parameters that each rank updates.
    owned_bytes: tuple[int, ...] = ()
    predicted_owned_bytes: tuple[int, ...] = ()
    #: How those two compare, as a sentence.
    shares: str | None = None
