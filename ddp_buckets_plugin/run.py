"""``torchrun ... -m ddp_buckets_plugin.run --logdir DIR train.py ARGS``: profile and record an unchanged script."""

from ddp_buckets_plugin.recorder.launcher import main

if __name__ == "__main__":
    main()
