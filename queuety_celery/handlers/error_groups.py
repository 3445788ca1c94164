"""Exception groups, as ``asyncio.TaskGroup`` raises them."""

from ..errors import PermanentError, RetryAfter, members_of


def agreed(error: BaseException) -> BaseException:
    """The member that stands for all of a group's errors. Without one, the error itself."""
    members = members_of(error)
    waits = [one for one in members if isinstance(one, RetryAfter)]
    if waits and len(waits) == len(members):
        return max(waits, key=lambda one: (one.use_attempt, one.seconds))
    general = (one for one in members if all(isinstance(other, type(one)) for other in members))
    all_permanent = members and all(isinstance(one, PermanentError) for one in members)
    return next(general, members[0] if all_permanent else error)
