"""The lines that give each rank its own batches, which a framework must then not share out again."""

from collections.abc import Sequence
from textwrap import indent

from ddp_buckets_plugin.advice.frameworks import family_of, trainer_lines
from ddp_buckets_plugin.questions.facts import Facts

_IMPORT_LOADER = "from torch.utils.data import DataLoader"
_IMPORT_PREPARE = "from accelerate.data_loader import prepare_data_loader"
_PREPARE = """\
# In place of accelerator.prepare(loader), which would share the batches out again.
loader = prepare_data_loader(loader, accelerator.device, num_processes=1, process_index=0, put_on_device=True)"""
_GIVE_TO_LIGHTNING = """\
# For Trainer(**options), and trainer.fit(model) without a loader.
type(model).train_dataloader = train_dataloader
options = dict(use_distributed_sampler=False, reload_dataloaders_every_n_epochs=1{})"""
_UNEVEN = {
    None: """\
sampler = UnevenSampler(dataset, batch_sizes={sizes})
loader = DataLoader(dataset, batch_sampler=sampler)
# Before each epoch: sampler.set_epoch(epoch)
# In each step of the epoch, counted from 0: loss = loss * sampler.loss_weight(step)""",
    "accelerate": f"""\
{_IMPORT_PREPARE}
sampler = UnevenSampler(dataset, batch_sizes={{sizes}})
loader = DataLoader(dataset, batch_sampler=sampler)
{_PREPARE}
def backward(loss, step):  # In place of accelerator.backward. The step counts from 0 in each epoch.
    accelerator.backward(loss * sampler.loss_weight(step))""",
    "transformers": f"""\
{_IMPORT_PREPARE}
# Before trainer.train(). Each epoch leaves out the samples that do not fill its last batch.
usual, compute_loss = trainer.get_train_dataloader(), trainer.compute_loss
sampler = UnevenSampler(usual.dataset, batch_sizes={{sizes}}, seed=trainer.args.seed, drop_last=True)
loader = DataLoader(usual.dataset, batch_sampler=sampler, collate_fn=usual.collate_fn, num_workers=usual.num_workers)
trainer.get_train_dataloader = lambda: prepare_data_loader(loader, num_processes=1, process_index=0)
def weighted_loss(model, inputs, return_outputs=False, num_items_in_batch=None):
    loss = compute_loss(model, inputs, return_outputs, num_items_in_batch)
    by_tokens = num_items_in_batch is not None and trainer.args.average_tokens_across_devices
    return loss * sampler.loss_weight(0) if model.training and not by_tokens else loss
trainer.compute_loss = weighted_loss""",
    "lightning": f"""\
from {{package}}.callbacks import LambdaCallback
def train_dataloader(self):
    self.sampler = UnevenSampler(dataset, batch_sizes={{sizes}})
    self.sampler.set_epoch(self.current_epoch)
    return DataLoader(dataset, batch_sampler=self.sampler)
def weigh(trainer, module, loss):
    loss.register_hook(lambda gradient: gradient * module.sampler.loss_weight(trainer.fit_loop.batch_idx))
{_GIVE_TO_LIGHTNING.format(", callbacks=[LambdaCallback(on_before_backward=weigh)]")}""",
}
_GIVEN = "`lengths` has each sample's length, and `pad` is your collate_fn."
_GROUP = """\
order = sorted(range(len(lengths)), key=lengths.__getitem__)
size = batch_size * world_size
groups = [order[start : start + size] for start in range(0, len(order) - size + 1, size)]
random.Random(epoch).shuffle(groups)
loader = DataLoader(dataset, batch_sampler=[group[rank::world_size] for group in groups], collate_fn=pad)"""
_BY_LENGTH = {
    None: f"# In each epoch, in place of DistributedSampler. {_GIVEN}\nimport random\n{_IMPORT_LOADER}\n{_GROUP}",
    "accelerate": f"""\
# In each epoch. {_GIVEN}
import random
{_IMPORT_LOADER}
{_IMPORT_PREPARE}
rank, world_size = accelerator.process_index, accelerator.num_processes
{_GROUP}
{_PREPARE}""",
    "transformers": "\n".join(trainer_lines({"train_sampling_strategy": '"group_by_length"'}))
    + "  # Before transformers 5, set group_by_length = True.",
    "lightning": f"""\
# {_GIVEN}
import random
{_IMPORT_LOADER}
def train_dataloader(self):
    epoch, rank, world_size = self.current_epoch, self.global_rank, self.trainer.world_size
{indent(_GROUP, "    ")}
    return loader
{_GIVE_TO_LIGHTNING.format("")}""",
}


def uneven_sampler_code(facts: Facts, sizes: Sequence[int], setup: Sequence[str]) -> str:
    """``setup`` has the lines that must run before a sampler can be made."""
    lines = _UNEVEN[family_of(facts)].format(sizes=sizes, package=facts.framework)
    return "\n".join([_IMPORT_LOADER, "from ddp_buckets_plugin.recorder import UnevenSampler", *setup, lines])


def grouping_code(facts: Facts) -> str:
    return _BY_LENGTH[family_of(facts)]
