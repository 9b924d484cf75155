"""One replayed backward pass, in the form of a measured step's timeline."""

import numpy as np

from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.schema.statistics import Span
from ddp_buckets_plugin.schema.timeline import PhaseSpan, Timeline, Transfer
from ddp_buckets_plugin.whatif.planner import Planner


def replay_timeline(planner: Planner, settings: WhatIf) -> Timeline | None:
    if planner.refusal or planner.why_no_time(settings):
        return None
    layout = planner.layout(settings)
    passes = max(planner.passes, key=lambda each: each.ready_us.shape[1])
    row = int(np.argsort(passes.end_us)[len(passes.end_us) // 2])
    played = planner.replay(passes, settings)
    backward_start_us, backward_end_us = float(passes.start_us[row]), float(played.backward_end_us[row])
    transfers, exposed_from_us = [], backward_end_us
    for column, position in enumerate(played.positions.tolist()):
        start_us, end_us = float(played.start_us[row, column]), float(played.end_us[row, column])
        exposed = Span(min(max(start_us, exposed_from_us), end_us), end_us)
        exposed_from_us = max(exposed_from_us, end_us)
        wire_bytes = int(played.wire_bytes[column])
        transfers.append(
            Transfer(
                name="all_reduce",
                role="bucket",
                bucket=position,
                bytes=wire_bytes,
                first_gradient_us=float(passes.ready_us[row, layout.first_gradient[position]]),
                ready_us=float(played.ready_us[row, column]),
                start_us=start_us,
                transfer_start_us=start_us,
                end_us=end_us,
                exposed=(exposed,) if exposed.start_us < end_us else (),
                exposed_us=end_us - exposed.start_us,
                algbw_bytes_per_s=wire_bytes * 1e6 / (end_us - start_us) if end_us > start_us else None,
            )
        )
    phases = (PhaseSpan("forward", 0.0, backward_start_us), PhaseSpan("backward", backward_start_us, backward_end_us))
    return Timeline(
        rank=None,
        step=None,
        duration_us=float(played.finish_us[row]),
        phases=tuple(phase for phase in phases if phase.end_us > phase.start_us),
        transfers=tuple(transfers),
        compute=(Span(0.0, backward_end_us),),
        notes=(Reason.REPLAYED,),
    )
