"""The conda environments that jobs run in: their files, building them, and looking into them."""

ACTIONS = ("create", "update", "list", "check")
