import pytest

from queuety_celery.store.queries import outbox, relays, workers
from queuety_celery.store.tables import schema
from queuety_celery.transport.rota import Rota
from queuety_celery.values.clock import SECOND
from queuety_celery.values.formats import FORMAT

TURN = 1000  # so long that the clock stands still while the test looks


def beaten(bench, count):
    rotas = [Rota(bench.engine.database, f"relay {number:02}", TURN) for number in range(count)]
    for rota in [*rotas, *rotas]:  # the second time, each sees them all
        rota.beat_if_due(count)
    return rotas


@pytest.mark.all_databases
@pytest.mark.parametrize("count", [1, 7])
def test_at_any_moment_one_relay_is_on_duty(bench, count):
    rotas = beaten(bench, count)
    to_middle_of_turn = 1.5 * TURN - rotas[0]._clock.now() / 1e6 % TURN

    on_duty = [
        [rota for rota in rotas if rota.on_duty_after(later) == later]
        for later in (to_middle_of_turn + turn * TURN for turn in range(count))
    ]
    assert sorted(rotas.index(rota) for (rota,) in on_duty) == list(range(count))
    assert max(rota.on_duty_after(0) for rota in rotas) <= (count - 1) * TURN


def relay_count(bench):
    return bench.engine.database.run(outbox.next_checks).relay_count


@pytest.mark.all_databases
def test_the_others_take_over_the_turns_of_a_relay_that_stops_at_their_next_pass(bench):
    first, second, third = beaten(bench, 3)
    assert (third.turn, third.has_lost_one, relay_count(bench)) == ((2, 3), False, 3)
    first.leave()
    for rota in (second, third):
        rota.beat_if_due(relay_count(bench))
    assert (second.turn, third.turn, third.has_lost_one) == ((0, 2), (1, 2), True)


@pytest.mark.all_databases
def test_many_relays_beat_no_more_often_than_a_few_and_one_after_another(bench):
    rotas = beaten(bench, 20)
    clock = rotas[0]._clock
    slots = sorted((clock.reading / SECOND + rota._next_beat - clock.asked_at) % 30 for rota in rotas)
    assert [round(slot / 1.5) % 20 for slot in slots] == list(range(20))

    def alive_after(seconds):
        later = clock.reading + seconds * SECOND
        return len(bench.engine.database.run(lambda db: relays.alive_and_gone(db, later))[0])

    assert (alive_after(35), alive_after(60)) == (20, 0)


@pytest.mark.all_databases
def test_many_workers_beat_no_more_often_than_a_few_and_count_as_alive_between_beats(bench):
    database = bench.engine.database

    def beat(number):
        worker = workers.Worker(f"worker {number}", ["celery"], FORMAT, "prefork", 1)
        return database.run(lambda db: workers.beat(db, str(number), worker))

    def alive_after(seconds):
        aging = schema.workers.update().values(seen_at=schema.workers.c.seen_at - seconds * SECOND)
        database.run(lambda db: db.execute(aging))
        return len(database.run(workers.alive))

    assert [beat(number) for number in range(20)][:3] == [3, 3, 3]
    assert {beat(number) for number in range(20)} == {20}
    assert (alive_after(45), alive_after(20)) == (20, 0)
