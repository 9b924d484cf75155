"""Histories of made-up jobs, written word by word."""

import random

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.history_format import MAGIC, Part, Trait, Value, step_word, text_words, value_word

#: A step of 100 ms, by ``Part``.
USUAL_MS = (2, 3, 30, 55, 4, 6)


def write_job(folder, steps, ranks=4, extra_ms=None, traits=None, values=None, jitter=0.01, seed=0, **described):
    """The three functions take a rank and a step, and return a dictionary by ``Part``, a ``Trait``, and pairs.

    All ranks leave the backward pass together, as under DDP, so the others wait there for one that has extra time.
    """
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(seed)
    process = {"world_size": ranks, "started_s": 1e9 + seed, "job": 1, "on_gpu": True, "replica_group": 0} | described
    words = [[MAGIC, text_words({"rank": rank, "pid": 100 + rank} | process)] for rank in range(ranks)]
    for step in range(steps):
        parts_us = [[1e3 * ms * chance.gauss(1, jitter) for ms in USUAL_MS] for _ in range(ranks)]
        for rank, own in enumerate(parts_us):
            for part, ms in (extra_ms(rank, step) or {}).items() if extra_ms else ():
                own[part] += 1e3 * ms
        latest_us = max(sum(own[: Part.REDUCTION]) for own in parts_us)
        for rank, own in enumerate(parts_us):
            own[Part.REDUCTION] += latest_us - sum(own[: Part.REDUCTION])
            flags = (traits(rank, step) if traits else 0) | Trait.UNMEASURED * (step < 10)
            words[rank] += [value_word(Value.STEP, 0)] * (step == 0) + [step_word(flags, own)]
            words[rank] += [value_word(kind, int(number)) for kind, number in (values(rank, step) if values else ())]
    for rank, own in enumerate(words):
        (folder / f"rank{rank}.{seed}.history").write_bytes(b"".join(own))
    return folder


def report_on(folder):
    return load_run(str(folder), LoadOptions(use_cache=False, jobs=1)).report


def findings_of(report):
    return {finding.id: finding for finding in report.findings}
