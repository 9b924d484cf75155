"""In which steps the history does more than keep time. That depends on a step's number alone, so all ranks agree."""

#: From the millionth step on, ever fewer stretches of this many steps are kept, so a file grows with the logarithm.
_STRETCH_STEPS, _WHOLE_STEPS = 1 << 10, 1 << 20


def sample_interval(step: int) -> int:
    """For memory and the learning rates: every step at first, and in the end every 64th."""
    return min(_power_of_two(step // 16), 64)


def check_interval(step: int) -> int:
    """For fingerprints: every fourth step at first, and in the end every 1,024th."""
    return min(max(_power_of_two(step // 4), 4), _STRETCH_STEPS)


def next_due(step: int) -> int:
    """Return the next step that is sampled, or that comes before a check."""
    sampled, checked = sample_interval(step + 1), check_interval(step + 2)
    return min((step // sampled + 1) * sampled, ((step + 1) // checked + 1) * checked - 1)


def is_kept(step: int) -> bool:
    return step // _STRETCH_STEPS % _power_of_two(2 * (step // _WHOLE_STEPS)) == 0


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)
