"""The entry of scripts printed by `retorta script`, which are kept by users: its name and input are fixed.

    python -m launcher.start < CONFIG

It freezes the run if this is its first start, and then becomes the run's supervisor.
"""

import os
import sys

from launcher.locations import forget_working_folder


def main() -> None:
    forget_working_folder()  # before any import that a file in that folder could shadow
    import dataclasses

    from launcher.config.stored import load_config
    from launcher.errors import RequestError
    from launcher.requests.checker import locate
    from launcher.requests.job_code import find_job, with_former_values
    from launcher.requests.planner import plan_request
    from launcher.requests.request import make_request
    from launcher.runtime.rank_processes import frozen_command, frozen_environment
    from launcher.slurm import partitions
    from launcher.slurm.tools import on_compute_node
    from launcher.submission import freeze

    try:
        if not on_compute_node():
            raise RequestError("This script would train on the login node: give it to sbatch.")
        config = load_config(sys.stdin.buffer.read().decode())
        module = find_job(config.job["name"]).load_for_submission()
        request = make_request(with_former_values(config, module), may_download=True)  # the script may be older
        run = locate(request)
        if request.preflight.open_keys:  # the model or the data was not at hand when the script was written
            live = partitions.query_partitions_of(request.config.cluster)
            request = plan_request(dataclasses.replace(request, live=live), run)
        if not run.exists():
            freeze.Freezer().create(request, run)
        elif not run.has_completed():
            run.mend_state()
            freeze.update(request.config, run)  # this may be a new script, with more memory or time
    except RequestError as error:
        print(f"retorta: {error}", file=sys.stderr)
        sys.exit(2)
    print(*request.notes, f"The run is {run.name}, and its log goes on in {run.log_file}", sep="\n", flush=True)
    with run.log_file.open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.chdir(run.code_dir)
    os.execve(sys.executable, frozen_command("supervisor", run, run.birth()), frozen_environment(os.environ))


if __name__ == "__main__":
    main()
