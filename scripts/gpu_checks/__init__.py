"""What `scripts/test-gpu` runs: real jobs under `ddp-buckets run`, each held to what torch and NVML say of it."""
