"""Print docs/keys.md from the schemas:  python -m tools.list_keys > docs/keys.md"""

import dataclasses
import json

from jobs import distill, dpo, evaluate, export, finetune, generate, script
from launcher.config.fields import rules_of
from launcher.config.schema import Config, Data, Eval, Generate, Recovery, Refit, Train
from launcher.config.site import Cluster, Environment, Partition

SECTIONS = [
    ("Run and resources", "", Config),
    ("Fine-tuning and the refit job", "job.", finetune.Settings),
    ("Distillation", "job.", distill.Settings),
    ("Preferences", "job.", dpo.Settings),
    ("The generate job", "job.", generate.Settings),
    ("The evaluate job", "job.", evaluate.Settings),
    ("Export", "job.", export.Settings),
    ("Any program", "job.", script.Settings),
    ("Data", "data.", Data),
    ("Training", "train.", Train),
    ("Refit", "refit.", Refit),
    ("Generation", "generate.", Generate),
    ("Evaluation", "eval.", Eval),
    ("Recovery", "recovery.", Recovery),
    ("Environment", "env.", Environment),
    ("Cluster", "cluster.", Cluster),
    ("A cluster's partition", "cluster.partitions.NAME.", Partition),
]


def page() -> str:
    lines = [
        "# Keys",
        "",
        "This page lists every setting. Give one on the command line as `key=value`. The keys `cluster=`, `env=`,",
        "`job=` and `experiment=` each choose a file in `conf/`. The value `null` unsets a key, and so does `auto` for",
        "a number or a boolean. A key marked with * affects the result, so another value for it makes another run.",
        "",
        "The page is made from the code, by `python -m tools.list_keys`.",
    ]
    for title, prefix, schema in SECTIONS:
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for field in dataclasses.fields(schema):
            if (rules := rules_of(field)).help:
                default = getattr(schema(), field.name)
                shown = default if isinstance(default, str) and default else json.dumps(default)
                mark = " *" * (rules.affects_result and not prefix.startswith(("env.", "cluster.")))
                choices = f" One of {', '.join(f'`{choice}`' for choice in rules.choices)}." * bool(rules.choices)
                lines.append(f"| `{prefix}{field.name}`{mark} | `{shown}` | {rules.help}{choices} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
