"""Durable canvases, beside the same canvases on plain Celery and our own builder in the same round."""

from functools import partial

from celery import chain, chord, group

from benchmarks.fan_out import bare_chord
from benchmarks.rig import Rig, ratios, spread
from tests.support.lab import Lab

RUNS, STEPS, ROUNDS = 300, 10, 5


def durable_chain(rig):
    def start():
        tasks = [rig.app.signature("count") for _ in range(STEPS - 1)]
        rig.queuety.durable(chain(*tasks, rig.app.signature("report"), app=rig.app)).delay(0)

    return start


def durable_chord(rig, size):
    def start():
        header = [rig.app.signature("item", (1,)) for _ in range(size)]
        rig.queuety.durable(chord(header, rig.app.signature("report_items"), app=rig.app)).delay()

    return start


def group_of_chains(rig, size, *, durable=True):
    def start():
        chains = group(
            [rig.app.signature("item", (1,)) | rig.app.signature("item") for _ in range(size)], app=rig.app
        )
        canvas = chains | rig.app.signature("report_items")
        (rig.queuety.durable(canvas) if durable else canvas).delay()

    return start


def chains(rig, *, inline):
    starts = {"durable": durable_chain(rig), "builder": rig.sequence(STEPS), "plain": rig.bare_chain(STEPS)}
    rates = {name: [] for name in starts}
    for start in starts.values():
        rig.timed(start, STEPS, 20)
    for _ in range(ROUNDS):
        for name, start in starts.items():
            rates[name].append(RUNS * STEPS / rig.timed(start, STEPS, RUNS))
    print(
        f"{RUNS} chains of {STEPS} tasks{', inline' * inline}: {spread(rates['durable'], 0)} steps a second"
    )
    for other in ("builder", "plain"):
        print(f"  to {other}: {spread(ratios(rates['durable'], rates[other]))}")


def chord_of_1000(rig):
    rounds = [
        [rig.timed(make(rig, 1000), 1000) for make in (durable_chord, bare_chord)] for _ in range(ROUNDS)
    ]
    durable, plain = zip(*rounds, strict=True)
    print(
        f"A chord of 1,000: {spread(durable)} s, which is {spread(ratios(durable, plain))} of plain Celery's"
    )


def stored_bytes(rig):
    """The length of every value in the tables that keep a finished run."""
    with rig.sql.connect() as db:
        columns = db.exec_driver_sql(
            "SELECT table_name, column_name FROM information_schema.columns "
            "WHERE table_schema = DATABASE() AND table_name LIKE 'queuety%%'"
        ).all()
    return sum(
        int(rig.scalar(f"SELECT COALESCE(SUM(LENGTH(`{column}`)), 0) FROM {table}"))
        for table, column in columns
    )


def growth(rig, what, make, plain, size):
    def cost(count):
        before = stored_bytes(rig)
        return rig.timed(make(rig, count), count), stored_bytes(rig) - before

    rounds = [(cost(size), cost(size // 10), rig.timed(plain(rig, size), size)) for _ in range(3)]
    seconds, stored = zip(*(ratios(large, small) for large, small, _ in rounds), strict=True)
    to_plain = [large[0] / bare for large, _, bare in rounds]
    times = [large[0] for large, *_ in rounds]
    print(f"{what} of {size:,}: {spread(times, 1)} s, {spread(to_plain)} of plain Celery's")
    print(f"  to a tenth the size: {spread(seconds, 1)} times the time, {spread(stored, 1)} times the bytes")


def main():
    with Lab() as lab:
        with Rig(lab) as rig:
            chains(rig, inline=False)
            chord_of_1000(rig)
            growth(rig, "A chord", durable_chord, bare_chord, 10_000)
            growth(rig, "A group of chains", group_of_chains, partial(group_of_chains, durable=False), 1000)
        with Rig(lab, settings={"queuety_inline_seconds": 1}) as rig:
            chains(rig, inline=True)


if __name__ == "__main__":
    main()
