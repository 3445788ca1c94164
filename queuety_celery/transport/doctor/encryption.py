"""Whether this process and the workers have the keys that the stored runs need."""

from functools import partial

from ...store.queries import rekeying, workers
from ..runtime import Runtime
from .findings import OK, PROBLEM, WARNING, Result

_RUNS_LOOKED_AT = 500


def check_encryption(runtime: Runtime) -> Result:
    database = runtime.database
    ours = database.key_names
    used = database.run(partial(rekeying.key_names_in_use, most=_RUNS_LOOKED_AT))
    running = database.run(workers.alive)
    holders = {"this process": ours, **{f"the worker {one.name}": one.key_names or [] for one in running}}
    # Whatever one of them encrypts under, all the others must be able to read.
    needed = used | {names[0] for names in holders.values() if names}
    gaps = {who: sorted(needed - set(names)) for who, names in holders.items()}
    if lacking := [f"{who} lacks {', '.join(gap)}" for who, gap in gaps.items() if gap]:
        return PROBLEM, (
            f"Runs are encrypted under keys that are not everywhere: {'; '.join(lacking)}. "
            "Put every key in queuety_encryption_keys of every process."
        )
    if database.keys is None:
        return OK, "Stored values are not encrypted, since queuety_encryption_keys is not set."
    if older := sorted(used - {ours[0]}):
        remedy = "Run `queuety rekey` before you drop it."
        return WARNING, f"Some runs are still under the key {', '.join(older)}. {remedy}"
    if stale := database.run(partial(rekeying.stale_tables, keys=database.keys)):
        return WARNING, f"Some rows of {', '.join(stale)} are not under the first key. Run `queuety rekey`."
    return OK, f"New values are encrypted under the key {ours[0]}."
