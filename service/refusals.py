"""Keeps refusals cheap. A client that retries at once would otherwise spend the cores on being refused."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from service.messages import Report
from service.problems import Problem

FLOOD_A_CORE_SECOND = 50  # refusals, past which verdicts are remembered
ASKED_A_CORE_SECOND = 100  # refusals that the core decided, past which they are held
REPEATED_A_CORE_SECOND = 500  # the same for those repeated from a verdict, outside the siding
PROMPT_SECONDS = 0.5
LONGEST_HOLD_SECONDS = 1.0  # the shortest Retry-After
TICK_SECONDS = 0.125
FLOOD_SECONDS = 1.0  # for which a key counts as flooding after its last verdict has lapsed


class Repeat(NamedTuple):
    """A refusal that is ready but for its request's id and domain."""

    text: bytes  # the whole response
    blank: bytes  # stands there for the id
    report: Report
    event: dict[str, Any] | None


@dataclass(slots=True)
class Verdict:
    """What the core said to a key a moment ago, and would only say again."""

    problem: Problem
    until: float
    routes: dict[str, Any] = field(default_factory=dict)  # on which it was given, by path template
    repeats: dict[tuple[str, int], Repeat] = field(default_factory=dict)  # by that and the id's length


class Pace:
    """A leaky bucket, as the time at which the next refusal is due."""

    def __init__(self, cores: float) -> None:
        self._cores = cores
        self._due = -math.inf

    def step(self, now: float, a_core_second: float) -> float:
        due = max(self._due, now - PROMPT_SECONDS) + 1 / (a_core_second * self._cores)
        self._due = min(due, now + LONGEST_HOLD_SECONDS)
        return self._due


class Refusals:
    """A short burst is refused at once. In a flood refusals are repeated without asking, or spaced out."""

    def __init__(self, cores: float) -> None:
        self._all, self._costly = Pace(cores), Pace(cores)
        self._verdicts: dict[bytes | None, Verdict] = {}  # by Authorization header; only valid keys get one
        self._swept = -math.inf

    def standing(self, authorization: bytes | None, now: float) -> Verdict | None:
        verdict = self._verdicts.get(authorization)
        return verdict if verdict and now < verdict.until else None

    def flooding(self, authorization: bytes | None, now: float) -> bool:
        verdict = self._verdicts.get(authorization)
        return verdict is not None and now < verdict.until + FLOOD_SECONDS

    def count(self, authorization: bytes | None, problem: Problem, route: Any, now: float) -> None:
        """Note a refusal. Only the core's own word starts a verdict, so a verdict cannot renew itself."""
        if now > self._swept + FLOOD_SECONDS:
            self._verdicts = {key: old for key, old in self._verdicts.items() if self.flooding(key, now)}
            self._swept = now
        if self._all.step(now, FLOOD_A_CORE_SECOND) <= now or not problem.stands:
            return
        verdict = self._verdicts.setdefault(authorization, Verdict(problem, now + problem.stands))
        if problem is not verdict.problem:
            verdict.problem, verdict.until, verdict.repeats = problem, now + problem.stands, {}
        verdict.routes[route.path] = route

    def hold(self, now: float, repeated: bool) -> float:
        """Seconds to wait before sending a refusal that went through the whole application."""
        due = self._costly.step(now, REPEATED_A_CORE_SECOND if repeated else ASKED_A_CORE_SECOND)
        # Held refusals leave together. Each waking of the loop disturbs a lane, and starts with cold caches.
        return max(0.0, due // TICK_SECONDS * TICK_SECONDS - now)

    def forget(self) -> None:
        self._verdicts.clear()
