"""Support for jobs with several ranks: the c10d store, DTensor shards, and the internals of DDP and FSDP."""
