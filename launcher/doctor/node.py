"""The doctor's short job. It looks at its compute node, and writes `answer.json` in its folder.

python -m launcher.doctor.node FOLDER
"""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from launcher import files, shared_disk
from launcher.config.schema import Config
from launcher.config.stored import load_config
from launcher.doctor import hub
from launcher.environments.images import in_image
from launcher.node import allocation, cgroup
from launcher.node.gpu_check import check_gpus
from launcher.slurm.measurements import keep_measurement

_INSIDE = "--in-image"


def examine(folder: Path, config: Config) -> dict[str, Any]:
    question = files.read_json(folder / "question.json")
    check = check_gpus(config)
    return {
        "node": allocation.node_name(),
        "gpu_check": check.details,
        "cgroup_version": cgroup.memory_version(),
        "cgroup_limit": min((limit.limit for limit in cgroup.memory_limits()), default=None),
        "allocated": allocation.memory_bytes(os.environ),
        "hub_unreachable": hub.why_unreachable(),
        "sees_cache": shared_disk.exists(Path(question["cache_mark"])),
    }


def main(folder: Path) -> None:
    config = load_config((folder / "config.yaml").read_text(encoding="utf-8"))
    if config.env.image and _INSIDE not in sys.argv:  # a job's ranks would see the node from there
        command = [*in_image(config, [folder], folder / "code"), "-m", "launcher.doctor.node", str(folder), _INSIDE]
        os.execvp(command[0], command)
    answer = examine(folder, config)
    # Now, since the doctor may have stopped waiting. It does so too, in case this node cannot write to the home.
    with contextlib.suppress(OSError):
        keep_measurement(files.read_json(folder / "question.json"), answer)
    files.write_json(folder / "answer.json", answer)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
