"""Whether the hub answers. The job's environment may lack its client."""

import http.client
import os
import urllib.error
import urllib.request

_TIMEOUT_S = 10


def why_unreachable() -> str | None:
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return "HF_HUB_OFFLINE is set"
    try:
        request = urllib.request.Request(os.environ.get("HF_ENDPOINT") or "https://huggingface.co", method="HEAD")
        urllib.request.urlopen(request, timeout=_TIMEOUT_S).close()
    except urllib.error.HTTPError as error:
        # A mirror may have no front page. These come from a proxy that bars the way.
        return f"HTTP {error.code}" if error.code in (407, 502, 503, 504) else None
    except (OSError, ValueError, http.client.HTTPException) as error:
        # Only the kind of failure: its text may hold an address with a password.
        reason = getattr(error, "reason", error)
        return getattr(reason, "strerror", None) or type(reason).__name__
    return None
