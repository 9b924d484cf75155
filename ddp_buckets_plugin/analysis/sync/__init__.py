"""Whether the replicas stay in sync: by following each rank's gradients, and by comparing the ranks' weights."""
