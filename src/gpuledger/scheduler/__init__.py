"""`gpuledger schedule`: a second scheduler, with gangs and fair-share queues."""
