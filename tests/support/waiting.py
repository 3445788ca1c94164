import time


def wait_for(condition, timeout=30, what=None, interval=0.02):
    """Return the first true value of ``condition()``, or raise ``TimeoutError``."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition}")
        time.sleep(interval)
    return value
