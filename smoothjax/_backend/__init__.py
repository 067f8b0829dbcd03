"""What suits a device: batch sizes, memory, replicas, and which passes and options a job gets."""
