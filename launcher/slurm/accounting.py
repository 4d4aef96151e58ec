"""What Slurm's accounting lets this user ask for: accounts, qualities of service and their limits."""

import dataclasses
import getpass
import re

from launcher.slurm.parsing import parse_limit_minutes, parse_table, parse_tres
from launcher.slurm.tools import call

# The columns of sacctmgr that hold a limit which one job can break by itself.
QOS_LIMITS = ("MaxWall", "MaxTRES", "MaxTRESPerNode", "MaxTRESPerUser", "MaxTRESPerAccount", "GrpTRES", "MinTRES")
ASSOCIATION_LIMITS = ("MaxWall", "MaxTRES", "MaxTRESPerNode", "GrpTRES")
_QOS_COLUMNS = ("Name", "Flags", *QOS_LIMITS)
_ASSOCIATION_COLUMNS = ("Account", "Partition", "QOS", "DefaultQOS", *ASSOCIATION_LIMITS)

Limits = dict[tuple[str, str], int]
"""By column and resource: `cpu`, `mem` in MiB, `node`, `gres/gpu`, `gres/gpu:TYPE`, or `time` in minutes."""


@dataclasses.dataclass(frozen=True)
class Qos:
    name: str
    flags: list[str]
    limits: Limits


@dataclasses.dataclass(frozen=True)
class Association:
    account: str
    partition: str
    """Empty where it holds in every partition."""
    qos: list[str]
    default_qos: str
    limits: Limits


@dataclasses.dataclass(frozen=True)
class Accounting:
    default_account: str
    associations: list[Association]
    qos: dict[str, Qos]
    has_filter: bool = False
    """A plugin of the site's sees each job first, and may give it another QOS than the default."""


def query_accounting(settings: dict[str, str]) -> Accounting | None:
    """None where nothing is enforced, or nothing can be told. `settings` are those of `scontrol show config`."""
    enforced = settings.get("AccountingStorageEnforce", "none").lower()
    if enforced in ("none", "(null)"):
        return None
    user, show = getpass.getuser(), ("sacctmgr", "--noheader", "--parsable2", "show")
    mine = ("where", f"user={user}", f"cluster={settings.get('ClusterName', '')}")
    associations = call(*show, "associations", *mine, f"format={','.join(_ASSOCIATION_COLUMNS)}").stdout
    if not associations.strip():
        return None
    accounting = parse_accounting(
        call(*show, "user", user, "format=DefaultAccount").stdout,
        associations,
        call(*show, "qos", f"format={','.join(_QOS_COLUMNS)}").stdout,
        with_limits=bool(re.search("limits|safe|all", enforced)),
    )
    return dataclasses.replace(accounting, has_filter=settings.get("JobSubmitPlugins", "(null)") != "(null)")


def parse_accounting(default_account: str, associations: str, qos: str, *, with_limits: bool = True) -> Accounting:
    def limits_in(row: dict[str, str]) -> Limits:
        if not with_limits:
            return {}
        limits = {(c, name): most for c in QOS_LIMITS[1:] for name, most in parse_tres(row.get(c, "")).items()}
        minutes = parse_limit_minutes(row["MaxWall"])
        return limits | ({("MaxWall", "time"): minutes} if minutes else {})

    return Accounting(
        default_account.strip().partition("\n")[0],
        [
            Association(row["Account"], row["Partition"], row["QOS"].split(","), row["DefaultQOS"], limits_in(row))
            for row in parse_table(associations, _ASSOCIATION_COLUMNS)
        ],
        {
            row["Name"]: Qos(row["Name"], row["Flags"].split(","), limits_in(row))
            for row in parse_table(qos, _QOS_COLUMNS)
        },
    )
