"""``python -m ddp_buckets_plugin`` is ``ddp-buckets``."""

import sys

from ddp_buckets_plugin.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
