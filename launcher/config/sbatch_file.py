"""Reading the #SBATCH lines of a user's own script as settings. See docs/sbatch-files.md."""

import dataclasses
import getpass
import math
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.config.units import format_mib
from launcher.errors import MissingInput, RequestError
from launcher.text import detect_encoding

_LARGEST_BYTES = 4 * 2**20  # Slurm's own limit
_MOST_TASKS = 1000
_SHORT = {
    "a": "array", "A": "account", "b": "begin", "B": "extra-node-info", "c": "cpus-per-task", "C": "constraint",
    "d": "dependency", "D": "chdir", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "i": "input",
    "J": "job-name", "k": "no-kill", "L": "licenses", "m": "distribution", "M": "clusters", "n": "ntasks", "N": "nodes",
    "o": "output", "O": "overcommit", "p": "partition", "q": "qos", "Q": "quiet", "s": "oversubscribe",
    "S": "core-spec", "t": "time", "v": "verbose", "w": "nodelist", "W": "wait", "x": "exclude",
}  # fmt: skip
_ALIASES = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks", "workdir": "chdir", "cluster": "clusters"}
_AS_THEY_ARE = {"partition": "partition"} | {
    option: f"cluster.{option.replace('-', '_')}" for option in ("account", "qos", "constraint", "mail-user")
}
_NOT_USED = {
    **dict.fromkeys(("output", "error", "open-mode"), "all output goes to the run's log, which `retorta logs` shows"),
    **dict.fromkeys(("wait", "parsable", "quiet", "verbose", "test-only"), "use --wait, --json or --dry-run"),
    "input": "the script gets no input",
    "kill-on-invalid-dep": "a run is cancelled when the run before it fails",
}
_REFUSED = {
    "clusters": "no verb could follow the job there: remove it, and submit on that cluster's login node",
    "wrap": "the script has its own commands: remove it",
    "ntasks-per-gpu": "write --ntasks-per-node instead",
}
_READ = [
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "cpus-per-task",
    "cpus-per-gpu",
    "gres",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "time",
    "mail-type",
    "job-name",
    "chdir",
    "array",
    "dependency",
    "signal",
    "requeue",
    "no-requeue",
]
_KNOWN = (*_READ, *_AS_THEY_ARE, *_NOT_USED, *_REFUSED)
_SIGNALS = {"2": "INT", "10": "USR1", "12": "USR2", "15": "TERM"}
_MAIL_TYPES = {"NONE": None, "STAGE_OUT": None} | dict.fromkeys((f"TIME_LIMIT_{n}" for n in (50, 80, 90)), "TIME_LIMIT")
_MIB = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}


class IsArray(RequestError):
    """The script stands for several runs, one for each of `tasks`."""

    def __init__(self, file: str, tasks: list[int]) -> None:
        super().__init__(f"{file} is a job array: submit it as a sweep, or choose one task with job.array_task=N.")
        self.tasks = tasks


def read_script(path: Path) -> str:
    """As it would be without what an editor on Windows adds, which sbatch refuses."""
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_BYTES:
            raise MissingInput(f"job.sbatch={path} is not a script that exists, of at most 4 MiB: check the path.")
        content = path.read_bytes()
        text = content.decode(detect_encoding(content))
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read job.sbatch={path} ({error}): check it, and save it as UTF-8.") from None
    if "\0" in text:
        raise RequestError(f"job.sbatch={path} is not text: name the script that you would give to sbatch.")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


@dataclasses.dataclass
class Directives:
    file: str
    options: dict[str, str] = dataclasses.field(default_factory=dict)
    """By their long names. As with sbatch, the last of a name counts."""
    notes: list[str] = dataclasses.field(default_factory=list)

    def refusal(self, option: str, why: str) -> RequestError:
        return RequestError(f"{self.file} has --{option}={self.options[option]}, but {why}.")

    def match(self, option: str, pattern: str, form: str) -> re.Match[str]:
        if not (found := re.fullmatch(pattern, self.options[option], re.ASCII | re.IGNORECASE)):
            raise self.refusal(option, f"that cannot be honoured: write it as {form}")
        return found

    def count(self, option: str) -> int | None:
        return int(self.match(option, r"0*[1-9]\d{0,5}", "a whole number")[0]) if option in self.options else None


def parse_directives(text: str, file: str) -> Directives:
    directives, has_begun = Directives(file), False
    for number, line in enumerate(text.split("\n"), 1):
        is_directive = bool(re.match(r"#SBATCH\b", line))
        if is_directive and not has_begun:
            directives.options |= _parse_line(line.removeprefix("#SBATCH"), f"{file}, line {number}")
        elif re.match(r"\s*#SBATCH\b", line):
            why = "follows a command" if is_directive else "is indented"
            directives.notes.append(f"{file}, line {number}, is not used, as by sbatch: it {why}.")
        has_begun |= bool(line.strip()) and not line.lstrip().startswith("#")
    return directives


def _parse_line(line: str, where: str) -> dict[str, str]:
    try:
        words, options = shlex.split(line, comments=True), {}
    except ValueError:
        raise RequestError(f"{where}, has a quote that is not closed: mend it.") from None
    while words:
        if (word := words.pop(0)).lower() in ("hetjob", "packjob"):
            raise RequestError(f"{where}, makes a heterogeneous job, which Retorta cannot run: submit it with sbatch.")
        if long := re.fullmatch(r"--([a-z][a-z-]*)(?:=(.*))?", word):
            name, value = _full_name(long[1]), long[2]
        elif word[:1] == "-" and word[1:2] in _SHORT:
            name, value = _SHORT[word[1]], word[2:] or None
        else:
            raise RequestError(f"{where}, has {word!r}, which is no option of sbatch: write --option=value.")
        if value is None and words and not words[0].startswith("-"):
            value = words.pop(0)
        options[name] = value or ""
    return options


def _full_name(name: str) -> str:
    """sbatch takes any beginning that fits one option, as in `--part` or `--out`."""
    fitting = [known for known in _KNOWN if known.startswith(name)]
    return _ALIASES.get(name) or (fitting[0] if len(fitting) == 1 else name)


def read_settings(file: str, given: Mapping[str, Any], *, on_slurm: bool) -> dict[str, Any]:
    """By key, what the script asks for. `given` is the command line's, which wins, and which totals are divided by."""
    text = read_script(Path(file).expanduser())
    directives = parse_directives(text, file)
    options, notes = directives.options, directives.notes
    for option in options.keys() & _REFUSED:
        raise directives.refusal(option, _REFUSED[option])
    for why in dict.fromkeys(_NOT_USED.values()):
        if unused := [f"--{option}" for option in options if _NOT_USED.get(option) == why]:
            notes.append(f"Ignored in {file}: {', '.join(unused)}; {why}.")
    if options.get("dependency") == "singleton":
        notes.append(f"Ignored in {file}: --dependency; a run is never started twice at once.")
    elif "dependency" in options and "after" not in given:
        raise directives.refusal("dependency", "a run waits only for other runs: name them with after=NAME")

    batch = {option: options[option] for option in ("job-name", "chdir") if options.get(option)}
    settings = _array(directives, given, batch) | _restarts(directives, text, batch)
    if on_slurm:
        settings |= _resources(directives, given, batch) | _site_options(directives, given)
    else:
        notes.append(f"On this machine, the resources that {file} asks for are not used.")
    return settings | {"job.batch": batch | {"notes": "\n".join(notes)}}


def _resources(directives: Directives, given: Mapping[str, Any], batch: dict[str, str]) -> dict[str, Any]:
    """What the script leaves out is as sbatch has it: one task with one CPU, and no GPU."""

    def count(key: str, otherwise: int) -> int:
        return int(text) if re.fullmatch(r"[1-9][0-9]{0,5}", text := str(given.get(key))) else otherwise

    options, tasks, per_node = directives.options, directives.count("ntasks"), directives.count("ntasks-per-node")
    own_nodes = math.ceil(tasks / per_node) if tasks and per_node else 1
    if "nodes" in options:
        own_nodes = int(directives.match("nodes", r"([1-9]\d{0,5})(-\d+)?", "a number of nodes")[1])
    nodes = count("nodes", own_nodes)
    ranks = count("ranks", 0) or (_share(directives, "ntasks", tasks, nodes) if tasks and "nodes" not in given else 0)
    ranks = ranks or per_node or _share(directives, "ntasks", tasks or nodes, nodes)
    settings = _gpus(directives, nodes, ranks, batch)
    gpus = count("gpus", settings["gpus"])
    if not gpus and given.get("device") == "cuda":
        del settings["gpus"]
    per_gpu = directives.count("cpus-per-gpu")
    cpus = count("cpus", directives.count("cpus-per-task") or max((per_gpu or 0) * gpus // ranks, 1))
    for option, times in (("mem-per-gpu", gpus), ("mem-per-cpu", cpus * ranks), ("mem", 1)):
        if option in options:
            number, unit = directives.match(option, r"(\d{1,12})(?:([KMGT])B?)?", "32G").groups("M")
            mib = math.ceil(int(number) * _MIB[unit.upper()] * times)
            settings["mem"] = format_mib(mib) if mib else "auto"
    if "time" in options and (seconds := _seconds(directives)):
        settings["time"] = f"{seconds}s"
    elif "time" not in given:
        directives.notes.append(f"{directives.file} sets no time limit, so the cluster file's holds: time= changes it.")
    return settings | {"nodes": nodes, "ranks": ranks, "cpus": cpus}


def _share(directives: Directives, option: str, total: int, nodes: int) -> int:
    if total % nodes:
        raise directives.refusal(option, f"{nodes} nodes must get equal shares: give ranks=, gpus= or nodes=")
    return total // nodes


def _gpus(directives: Directives, nodes: int, ranks: int, batch: dict[str, str]) -> dict[str, Any]:
    """Asked for in the script's own way, so that it gets the variables that it expects."""
    options, settings = directives.options, dict[str, Any](gpus=0)
    for entry in options.get("gres", "").split(","):
        if found := re.fullmatch(r"(?:gres[/:])?(gpu|shard)(?::(?!\d+$)([^:]+))?(?::(\d{1,6}))?", entry, re.ASCII):
            number = int(found[3] or 1)
            shards = {"gpus": 1, "cluster.gpu_flag": "shard", "cluster.shards": number}
            settings = shards if found[1] == "shard" else {"gpus": number, "cluster.gpu_flag": "gres"}
            settings |= {"cluster.gpu_type": found[2]} if found[2] else {}
            options["gres"] = ",".join(other for other in options["gres"].split(",") if other != entry)
    for option in (option for option in ("gpus-per-task", "gpus", "gpus-per-node") if option in options):
        kind, text = directives.match(option, r"(?:([^:,]+):)?(\d{1,6})", "2, or a100:2").groups()
        number = _share(directives, option, int(text), nodes) if option == "gpus" else int(text)
        settings |= {"cluster.gpu_type": kind} if kind else {}
        if option == "gpus-per-task":  # of the job it would also bind the GPU check, which must see them all
            batch[option], settings["gpus"] = options[option], settings["gpus"] or number * ranks
        else:
            settings |= {"gpus": number, "cluster.gpu_flag": option}
    return settings


def _seconds(directives: Directives) -> int:
    """In Slurm's forms, where 30 is minutes and 30:00 minutes and seconds. 0 is no limit."""
    form = r"unlimited|infinite|(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,4}){0,2})"
    days, clock = directives.match("time", form, "HOURS:MM:SS or DAYS-HOURS").groups()
    parts = [int(part) for part in (clock or "0").split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _site_options(directives: Directives, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that Retorta has no opinion on go to sbatch as they are."""
    options = directives.options
    settings: dict[str, Any] = {key: options[option] for option, key in _AS_THEY_ARE.items() if options.get(option)}
    if options.keys() & {"mail-type", "mail-user"}:
        kinds = (_MAIL_TYPES.get(kind, kind) for kind in options.get("mail-type", "NONE").upper().split(","))
        settings["cluster.mail_type"] = list(dict.fromkeys(filter(None, kinds)))
        if settings["cluster.mail_type"] and not options.get("mail-user"):
            settings["cluster.mail_user"] = getpass.getuser()
    passed = {option: value for option, value in options.items() if option not in _KNOWN}
    passed |= {"gres": options["gres"]} if options.get("gres") else {}
    passed |= {"mem": "0"} if re.fullmatch(r"0+[KMGT]?B?", options.get("mem", "")) and "mem" not in given else {}
    return settings | {
        "cluster.directives": [f"--{option}{'=' * bool(value)}{value}" for option, value in passed.items()]
    }


def _restarts(directives: Directives, text: str, batch: dict[str, str]) -> dict[str, Any]:
    """A script that asks to be warned or requeued is one that can go on from what it saved."""
    options, settings = directives.options, dict[str, Any]()
    if "signal" in options:
        form = r"(?:R?(B?)R?:)?(?:SIG)?(INT|USR1|USR2|TERM|2|10|12|15)(?:@([1-9]\d{0,4}))?"
        to_shell, name, seconds = directives.match("signal", form, "B:USR1@120, with USR1, USR2, INT or TERM").groups()
        settings |= {"job.stop_signal": _SIGNALS.get(name, name.upper()), "recovery.warning": f"{seconds or 60}s"}
        batch["signal"] = "shell" if to_shell else "steps"
    requeues_itself = re.search(r"^[^#\n]*\bscontrol +requeue", text, re.MULTILINE)
    if "no-requeue" not in options and (options.keys() & {"requeue", "signal"} or requeues_itself):
        settings["job.resumable"] = True
    elif "signal" in options:
        directives.notes.append(f"Ignored in {directives.file}: --signal; only a job.resumable=true run is warned.")
    return settings


def _array(directives: Directives, given: Mapping[str, Any], batch: dict[str, str]) -> dict[str, Any]:
    if "array" not in directives.options:
        return {}
    one = r"\d{1,7}(?:-\d{1,7}(?::[1-9]\d{0,6})?)?"
    ranges, most = directives.match(
        "array", rf"({one}(?:,{one})*)(?:%([1-9]\d{{0,5}}))?", "0-9, 1,3,5 or 0-20:5%2"
    ).groups()
    found = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", ranges)
    spans = [range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in found]
    if not all(spans) or sum(map(len, spans)) > _MOST_TASKS:
        raise directives.refusal("array", f"a sweep has from 1 to {_MOST_TASKS:,} points: divide it")
    tasks = sorted({task for span in spans for task in span})
    if "job.array_task" not in given:
        raise IsArray(directives.file, tasks)
    batch["array"] = f"{tasks[0]} {tasks[-1]} {spans[0].step} {len(tasks)}"
    return {"throttle": int(most or len(tasks))}
