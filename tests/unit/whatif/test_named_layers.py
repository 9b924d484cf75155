"""Which modules count as layers. The expected ones are instances of the class that each library repeats."""

import re

import pytest
import torch
import torchvision
from torch import nn

from ddp_buckets_plugin.advice.plans.job_lines import finding_by_name
from ddp_buckets_plugin.model.record import Record, RecordedWrapper
from ddp_buckets_plugin.recorder.wrapper import list_parameters
from ddp_buckets_plugin.whatif.named_layers import name_layers


def layers_of(model):
    containers = [name for name, one in model.named_modules() if isinstance(one, nn.ModuleList | nn.ModuleDict)]
    parameters = tuple(described for _, described in list_parameters(model, ()))
    wrapper = RecordedWrapper(parameters=parameters, containers=tuple(containers))
    return name_layers(Record(torch_version="2", wrappers=(wrapper,)))


def names_of(model, *classes):
    return {name for name, one in model.named_modules() if type(one).__name__ in classes}


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("resnet18", ["BasicBlock"]),
        ("efficientnet_b0", ["MBConv"]),
        ("swin_t", ["SwinTransformerBlock"]),
        ("maxvit_t", ["MaxVitLayer"]),
        ("vit_b_32", ["EncoderBlock"]),
        ("squeezenet1_1", ["Fire"]),
        ("vgg11", []),
    ],
)
def test_the_layers_are_the_blocks_and_not_their_stages_or_parts(name, classes):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)

    assert set(layers_of(model).kinds) == names_of(model, *classes)


def test_a_list_that_nothing_calls_gives_way_to_its_members():
    def pair():
        return nn.ModuleList([nn.TransformerEncoderLayer(8, 2, 8), nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 8))])

    model = nn.ModuleDict({"layers": nn.ModuleList([pair(), pair()])})

    assert set(layers_of(model).kinds) == names_of(model, "TransformerEncoderLayer", "Sequential")


def test_names_cannot_tell_layers_that_have_no_number():
    model = nn.Module()
    model.early, model.late = (nn.TransformerEncoderLayer(8, 2, 8) for _ in range(2))

    assert layers_of(model) is None


@pytest.mark.parametrize("name", ["blocks", "a(+'\n", 'a"\\'])
def test_the_pasted_lines_take_a_name_as_text(name):
    layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 8) for _ in range(2))
    scope = {"model": nn.ModuleDict({name: layers})}

    exec(finding_by_name(layers_of(scope["model"]).pattern, "found"), scope)

    assert scope["found"] == list(layers)


def test_the_layers_of_a_compiled_model_are_found_before_it_is_compiled_too():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)

    pattern = layers_of(compiled := torch.compile(model)).pattern

    for each in (model, compiled):
        assert [one for name, one in each.named_modules() if re.fullmatch(pattern, name)] == list(model.layers)


def test_a_block_is_no_list_for_having_only_numbered_children():
    with torch.device("meta"):
        model = torchvision.models.video.r3d_18()

    assert set(layers_of(model).kinds) == names_of(model, "BasicBlock")
