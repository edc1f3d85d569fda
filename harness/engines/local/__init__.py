"""What the engines that run in a worker process on this machine have in common."""
