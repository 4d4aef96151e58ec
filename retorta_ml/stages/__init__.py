"""What recipes call, before the queue and in the job. Only this layer sees `Job` and `Preflight`."""
