"""One sentence serves the command line and the tab. It names a flag of ``ddp-buckets``, and the tab rewords that."""

from ddp_buckets_plugin.server.loader import FLAGS

#: What stands in the tab for each flag. The tab gets this table with its types.
FLAG_WORDS = {
    "--bucket-cap-mb": "the field for the cap",
    "--batch-size": "the field for the batch size",
    "--keep-gradients": "the switch that keeps the gradients",
    "--length": "the field for the length",
    "--link-gbit": "the field for the link's speed",
    "--memory-gib": "the field for the GPU's memory",
    "--network-gbit": "the field for the link between hosts",
    "--ranks": "the field for the ranks",
    "--torch-version": "the torch menu",
    "--window": "the Profiling window menu",
    **{f"--{name.replace('_', '-')}": f"TensorBoard's `--ddp_buckets_{name}`" for name, _, _ in FLAGS},
}
