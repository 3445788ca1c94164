from tests.support.inside import perform
from tests.support.registration import handler


@handler(transactional=True)
def charge_in_transaction(state):
    perform("charge", state)
    return {"payment": "P-1"}
