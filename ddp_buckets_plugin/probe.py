"""``torchrun ... -m ddp_buckets_plugin.probe --logdir DIR``: measure the link between the ranks."""

import sys

from ddp_buckets_plugin.recorder.probe_command import main

if __name__ == "__main__":
    sys.exit(main())
