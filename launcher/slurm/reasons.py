"""Why Slurm keeps a job pending, in a sentence, and the fix where waiting cannot help."""

import re

_WAITS_FOR = {
    "Priority": "jobs of higher priority",
    "Resources": "resources to come free",
    "Dependency": "the job before it",
    "BeginTime": "its start time, or the pause after a requeue",
    "JobArrayTaskLimit": "its turn in the sweep",
    "JobHeldUser": "`scontrol release`",
    "JobHeldAdmin": "an administrator to release it",
    "ReqNodeNotAvail": "nodes that are down or reserved",
    "PartitionDown": "its partition to be brought up again",
    # Submission has made sure that the job alone is within these.
    r"(Assoc|QOS)(Grp\w*|Max\w*PerUser\w*|MaxJobs\w*)|Max\w*PerAccount": "other jobs of yours or of your group to end",
}
_SPENT = "the allocation is spent: ask the administrators for more, or resume it with another cluster.account="
# The first that matches counts. Each is what to give `resume`, or a whole explanation.
_NEVER_STARTS = {
    r"(Assoc|QOS)Grp(\w*(?<!Run)Min(ute)?s\w*|Wall\w*)|QOSUsageThreshold": _SPENT,
    r"PartitionTimeLimit|(Assoc|QOS)Max(Wall\w*|\w*Min(ute)?sPerJob\w*)": "a shorter time=",
    r"MaxMemPerLimit|(Assoc|QOS)MaxMem(ory)?Per(Job|Node)": "a smaller mem=",
    r"(Assoc|QOS)MaxCpuPer(Job|Node)\w*": "fewer cpus=",
    r"(Assoc|QOS)MaxGRESPer(Job|Node)": "fewer gpus=",
    r"PartitionNodeLimit|(Assoc|QOS)MaxNodePerJob\w*": "other nodes=",
    r"(Assoc|QOS)Max\w*Per(Job|Node)\w*": "smaller resources, or another cluster.qos=",
    r"QOSMin\w*": "larger resources, or another cluster.qos=",
    "BadConstraints|PartitionConfig": "a mem=, cpus= and gpus= that one node of its partition has",
    "PartitionInactive": "another partition=",
    "InvalidAccount|AccountNotAllowed": "another cluster.account=",
    "InvalidQOS|QOSNotAllowed": "another cluster.qos=",
    "DependencyNeverSatisfied": "the job before it has failed: cancel it, and resume both",
    "JobHoldMaxRequeue|launch.failed.requeued.held|user.env.retrieval.failed.requeued.held": (
        "Slurm failed to start it and holds it: try `scontrol release`, or cancel it and resume it"
    ),
}


def explain_reason(reason: str) -> str:
    name = reason.partition(",")[0]
    if fix := _look_up(_NEVER_STARTS, name):
        how = fix if ": " in fix else f"it asks for what the site does not allow: cancel it, and resume it with {fix}"
        return f"Waiting will not start it ({reason}), as {how}."
    awaited = _look_up(_WAITS_FOR, name)
    return f"It waits for {awaited} ({reason})." if awaited else f"Slurm holds it for: {reason}."


def _look_up(table: dict[str, str], name: str) -> str | None:
    return next((text for pattern, text in table.items() if re.fullmatch(pattern, name)), None)
