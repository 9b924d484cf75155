import json

import pytest

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.reduction import Slot
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.strategies.ddp.rule import Rule, assign_buckets, limits_for
from ddp_buckets_plugin.strategies.ddp.wrappers import CapInterval, cap_interval
from tests.support.shared import DATA, needs_shared

MIB = 1 << 20
LAYOUTS = json.loads((DATA / "ddp/layouts.json").read_text())["layouts"] if DATA.is_dir() else []


def slots(*sizes, dtype="uint8"):
    return [Slot(tensor=Tensor((size,), dtype)) for size in sizes]


def summary(assignments):
    return [(found.members, found.closed_by) for found in assignments]


def test_a_bucket_closes_on_reaching_its_limit_and_never_splits_a_parameter():
    assert summary(assign_buckets(slots(4, 6, 9, 50, 3), Rule((10,)))) == [
        ((0, 1), "limit"),
        ((2, 3), "limit"),
        ((4,), "end"),
    ]


def test_definition_order_launches_the_small_first_bucket_last():
    assert summary(assign_buckets(slots(MIB, MIB, MIB), Rule(limits_for(None), "definition"))) == [
        ((1, 2), "end"),
        ((0,), "first_limit"),
    ]


@pytest.mark.parametrize(
    ("cap", "version", "limits"),
    [
        (None, "2.13.0", (MIB, 25 * MIB)),
        (25, "2.4.0", (25 * MIB,)),
        (25, "2.10.0+cu128", (25 * MIB,)),
        (25, "2.3.1", (MIB, 25 * MIB)),
        (0.5, "1.12", (MIB, MIB // 2)),
    ],
)
def test_a_passed_cap_replaces_the_first_limit_from_torch_2_4(cap, version, limits):
    assert limits_for(cap, version) == limits


def test_a_version_that_is_none_is_refused():
    with pytest.raises(UsageError, match="'nightly' is not a torch version"):
        limits_for(25, "nightly")


def test_the_cap_lies_above_what_stayed_open_and_at_most_what_closed():
    layout = [slots(4, 8), slots(7, 20), slots(3)]
    assert cap_interval(layout, small_first=False) == CapInterval(7, 12)
    assert cap_interval(layout, small_first=True) is None
    assert cap_interval([slots(4, 2), slots(7, 20)], small_first=False) is None


def test_the_roundest_cap_is_assumed():
    assert CapInterval(int(79.7 * MIB), 471 * MIB).roundest_bytes() == 100 * MIB
    assert CapInterval(int(1.2 * MIB), 2 * MIB).roundest_bytes() == 2 * MIB


@needs_shared
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout['scenario']}-{layout['torch']}")
def test_the_rule_gives_each_layout_of_the_real_reducer(layout):
    arguments = layout["ddp_kwargs"]
    limits = tuple(int(cap * MIB) for cap in arguments.get("bucket_cap_mb_list", ()))
    limits = limits or limits_for(arguments.get("bucket_cap_mb"), layout["torch"])
    bucketed = {name for bucket in layout["steady_buckets"] for name in bucket["params"]}
    parameters = {parameter["name"]: parameter for parameter in layout["params"] if parameter["name"] in bucketed}
    if arguments.get("find_unused_parameters"):
        walk, order = "definition", list(parameters)
    elif layout["loop_feature"] == "python_reducer":  # Its idle C++ reducer keeps the first layout.
        walk, order, limits = "definition", list(parameters), (1 << 60,)
    else:
        walk = "ready_reversed" if layout["env"] else "ready"
        order = [name for name in dict.fromkeys([*layout["ready_order"], *parameters]) if name in parameters]
    walked = [
        Slot(
            tensor=Tensor(tuple(parameters[name]["shape"]), parameters[name]["dtype"]),
            sparse=layout["model_feature"] == "sparse" and name == "table.weight",
        )
        for name in order
    ]

    predicted = assign_buckets(walked, Rule(limits, walk))

    assert [(found.size_bytes, {order[member] for member in found.members}) for found in predicted] == [
        (bucket["bytes"], set(bucket["params"])) for bucket in layout["steady_buckets"]
    ]
