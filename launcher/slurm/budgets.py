"""The allocations that jobs use up, such as an account's GPU minutes, as Slurm's controller counts them."""

import dataclasses
import re
from collections.abc import Collection

from launcher.slurm.tools import call, parse_pairs

_DEEPEST_ACCOUNT = 6


@dataclasses.dataclass(frozen=True)
class Budget:
    owner: str
    resource: str
    """As `cpu`, `gres/gpu` or `billing`; `time` counts the job's minutes as they are."""
    minutes: int
    used: int


@dataclasses.dataclass
class Budgets:
    of_accounts: dict[tuple[str, str, str], list[Budget]] = dataclasses.field(default_factory=dict)
    """By account, user and partition. The last two are empty for the account as a whole."""
    of_qos: dict[str, list[Budget]] = dataclasses.field(default_factory=dict)
    parents: dict[str, str] = dataclasses.field(default_factory=dict)

    def charged(self, account: str, user: str, partition: str, qos_names: Collection[str]) -> list[Budget]:
        """Of each resource, a QOS that has a budget replaces those of the accounts."""
        by_qos = [budget for name in qos_names for budget in self.of_qos.get(name, ())]
        by_accounts = list(self.of_accounts.get((account, user, partition), ()))
        for _ in range(_DEEPEST_ACCOUNT):
            by_accounts += self.of_accounts.get((account, "", ""), ())
            account = self.parents.get(account, "")
        return by_qos + [budget for budget in by_accounts if budget.resource not in {b.resource for b in by_qos}]

    def read(self, text: str) -> None:
        """Of `scontrol --oneliner show assoc_mgr`."""
        for line in text.splitlines():
            pairs = parse_pairs(line.partition(" Account Limits")[0])
            name, account, user = (pairs.get(key, "").partition("(")[0] for key in ("QOS", "Account", "UserName"))
            limits = f"{pairs.get('GrpTRESMins', '')},time={pairs.get('GrpWall', '')}"
            owner = f"the QOS {name}" if name else f"your share of {account}" if user else f"the account {account}"
            found = re.findall(r"([\w/:.-]+)=(\d+)\((\d+)", limits)
            budgets = [Budget(owner, resource, int(minutes), int(used)) for resource, minutes, used in found]
            if name:
                self.of_qos[name] = budgets
            elif account:
                self.of_accounts[account, user, pairs.get("Partition", "")] = budgets
                if not user:
                    self.parents[account] = pairs.get("ParentAccount", "").partition("(")[0]


def query_budgets(accounts: Collection[str]) -> Budgets:
    """Of these accounts, of those above them, and of every QOS. Empty where the site keeps usage private."""
    budgets, wanted, kinds = Budgets(), set(accounts), "assoc,qos"
    for _ in range(_DEEPEST_ACCOUNT):
        if not wanted:
            break
        words = f"accounts={','.join(sorted(wanted))}", f"flags={kinds}"
        budgets.read(call("scontrol", "--oneliner", "show", "assoc_mgr", *words).stdout)
        # Asking for the root would list nothing that a site uses.
        wanted, kinds = {budgets.parents.get(name, "") for name in wanted} - {"", "root", *budgets.parents}, "assoc"
    return budgets
