import pytest

from queuety_celery.transport.rota import Rota

TURN = 1000  # so long that the clock stands still while the test looks


@pytest.mark.all_databases
@pytest.mark.parametrize("count", [1, 7])
def test_at_any_moment_one_relay_is_on_duty(bench, count):
    rotas = [Rota(bench.engine.database, f"relay {number}", TURN) for number in range(count)]
    for rota in [*rotas, *rotas]:  # the second time, each sees them all
        rota._clock = None
        rota.beat_if_due()
    to_middle_of_turn = 1.5 * TURN - rotas[0]._clock.now() / 1e6 % TURN

    on_duty = [
        [rota for rota in rotas if rota.on_duty_after(later) == later]
        for later in (to_middle_of_turn + turn * TURN for turn in range(count))
    ]
    assert sorted(rotas.index(rota) for (rota,) in on_duty) == list(range(count))
    assert max(rota.on_duty_after(0) for rota in rotas) <= (count - 1) * TURN
