"""Report what a job gets on its node. The GPU check itself opens every job, this one too.

python -m launcher +cluster=carbono job=gpucheck
"""

from launcher.api import Job, format_bytes


def run(job: Job) -> None:
    memory = job.memory()
    job.event(
        "node",
        f"{job.device}, {job.cpus} CPU(s), {format_bytes(memory.limit)} of memory (set by {memory.source})",
        device=job.device,
        cpus=job.cpus,
        memory_bytes=memory.limit,
    )
    job.report(device=job.device, cpus=job.cpus, memory=format_bytes(memory.limit))
