"""Find out whether the Hugging Face hub answers. Its client would wait for ever if it doesn't."""

import time

_MEMORY_SECONDS = 120
_failures: dict[str, tuple[float, str]] = {}
"""When and why each endpoint last failed, so that a command waits for it only once."""


def why_unreachable(name: str, kind: str) -> str | None:
    """Ask the hub about a "model" or a "dataset". Any answer but a server's error will do."""
    from huggingface_hub import HfApi, constants, errors, is_offline_mode

    if is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    when, reason = _failures.get(constants.ENDPOINT, (0.0, ""))
    if reason and time.monotonic() - when < _MEMORY_SECONDS:
        return reason
    try:
        HfApi().repo_info(name, repo_type=kind, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.HFValidationError:
        return None
    except Exception as error:  # The hub's client raises its transport's errors too.
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code < 500:
            return None
        detail = (str(error).strip() or type(error).__name__).splitlines()[0]
        reason = f"{constants.ENDPOINT} doesn't answer: {detail.rstrip('.')}"
        _failures[constants.ENDPOINT] = time.monotonic(), reason
        return reason
    return None
