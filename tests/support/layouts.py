"""Layouts from our side in the form of ``ddp_jobs.reducer_buckets``: each bucket's bytes and parameter names."""


def reported(buckets):
    return [(bucket.bytes, [parameter.name for parameter in bucket.parameters]) for bucket in buckets]


def recorded(wrapper):
    buckets = [[wrapper.parameters[position] for position in bucket] for bucket in wrapper.buckets]
    return [(sum(each.tensor.size_bytes for each in bucket), [each.name for each in bucket]) for bucket in buckets]
