"""Hooks for schemathesis."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    """A valid request can ask for minutes of work."""
    if isinstance(case.body, dict):
        asked = case.body.get("timeout")
        if asked is None or (isinstance(asked, int | float) and 2 < asked <= 86_400):
            case.body["timeout"] = 2
