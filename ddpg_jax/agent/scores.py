"""The results of evaluation episodes, tallied step by step on a device or on the host."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ddpg_jax.backends.types import Scalar
from ddpg_jax.buffers.transitions import is_valid

# One value for each episode. The arrays are JAX's, or NumPy's where the host plays the episodes.
type Flags = Bool[Any, " episodes"]
type Numbers = Float[Any, " episodes"]
type Observations = Float[Any, "episodes obs"]

# The keys of an info that say whether the task is solved, in order of preference.
_SUCCESS_KEYS = ("success", "is_success")


class InfoTotals(NamedTuple):
    """One number of the environment's info, over each episode. It is NaN until it is reported."""

    last: Numbers
    sum: Numbers
    highest: Numbers

    def after(self, value: Numbers) -> "InfoTotals":
        """Adds one step's values, in which NaN stands for none."""
        xp = value.__array_namespace__()
        total = xp.where(xp.isnan(self.sum), 0, self.sum) + value
        new = value, total, xp.fmax(self.highest, value)
        return InfoTotals(*(xp.where(xp.isnan(value), *x) for x in zip(self, new, strict=True)))


class Scores(NamedTuple):
    """The results of evaluation episodes.

    Attributes:
        returns: The undiscounted returns.
        broken: Whether an invalid reward or observation made the return unknowable.
        discounted: The discounted returns.
        tail: The discount on what would follow the last step, which is 0 after termination. So
            `discounted + tail * V(last_obs)` estimates `V(first_obs)`.
        first_obs: The first observations.
        last_obs: The last observations.
        length: The number of steps.
        info: What the environment reported, by name.
    """

    returns: Numbers
    broken: Flags
    discounted: Numbers
    tail: Numbers
    first_obs: Observations
    last_obs: Observations
    length: Numbers
    info: dict[str, InfoTotals]

    def mean_return(self) -> Float[Array, ""]:
        """Returns NaN if any episode broke: those may be the hard ones, so the rest are biased."""
        return jnp.where(self.broken.any(), jnp.nan, self.returns.mean())

    def mean(self, values: Numbers) -> Float[Array, ""]:
        """Averages a diagnostic over the episodes that did not break, or gives NaN if all did."""
        return jnp.mean(values, where=~self.broken)

    def info_curves(self) -> dict[str, Float[Any, "*members"]]:
        """Averages the info over the last axis, that of the episodes.

        `success` is taken at an episode's last step and `success_once` at its best. Any other
        number gives its last value under its own name, and its sum as `NAME_sum`. Like the return,
        each is NaN if an episode broke. It is also NaN if no episode reported the number.
        """
        xp, others = self.broken.__array_namespace__(), dict(self.info)

        def mean(values: Float[Any, "*members episodes"], silence_is_zero: bool) -> Any:
            reported = (~xp.isnan(values)).sum(-1, dtype=xp.float32)
            count = values.shape[-1] if silence_is_zero else xp.maximum(reported, 1)
            is_known = (reported > 0) & ~self.broken.any(-1)
            return xp.where(is_known, xp.nansum(values, -1) / count, xp.nan).astype(xp.float32)

        curves = {}
        if key := next((key for key in _SUCCESS_KEYS if key in others), None):
            success = others.pop(key)
            curves["success"] = mean(success.last, silence_is_zero=True)
            curves["success_once"] = mean(success.highest, silence_is_zero=True)
        for name, totals in sorted(others.items()):
            curves[unused_name(name, curves)] = mean(totals.last, silence_is_zero=False)
        for name, totals in sorted(others.items()):
            curves[unused_name(f"{name}_sum", curves)] = mean(totals.sum, silence_is_zero=True)
        return curves


def is_zero_unless_reported(curve: str) -> bool:
    """Whether episodes that never reported a curve's number count as 0, as a success does."""
    return curve in ("success", "success_once") or curve.endswith("_sum")


class Tally(NamedTuple):
    """The scores so far of episodes that are being played.

    An episode breaks at an invalid reward, or at an invalid observation from which it does not
    recover at the next step.

    Attributes:
        running: Whether the episode has neither ended nor broken.
        bad_obs: Whether its latest observation was invalid.
        scores: The totals so far.
    """

    running: Flags
    bad_obs: Flags
    scores: Scores

    @classmethod
    def start(cls, obs: Observations, info_names: Iterable[str] = ()) -> "Tally":
        """Returns the tally of episodes that begin at `obs`. A compiled loop needs the names."""
        xp = obs.__array_namespace__()
        false, zeros = xp.zeros(len(obs), bool), xp.zeros(len(obs), xp.float32)
        info = dict.fromkeys(info_names, _unreported(zeros))
        return cls(~false, false, Scores(zeros, false, zeros, zeros + 1, obs, obs, zeros, info))

    def after(
        self,
        obs: Observations,
        reward: Numbers,
        terminated: Flags,
        truncated: Flags,
        gamma: Scalar,
        info: Mapping[str, Numbers],
    ) -> "Tally":
        """Returns the tally after one more step of each episode that is still running."""
        xp, running, so_far = obs.__array_namespace__(), self.running, self.scores
        bad_obs, ended = ~is_valid(obs).all(1), terminated | truncated
        breaks = running & (~is_valid(reward) | (bad_obs & (self.bad_obs | ended)))
        reward = xp.where(running & ~breaks, reward, 0)
        totals = {
            name: (so_far.info.get(name) or _unreported(x)).after(xp.where(running, x, xp.nan))
            for name, x in info.items()
        }
        scores = so_far._replace(
            returns=so_far.returns + reward,
            broken=so_far.broken | breaks,
            discounted=so_far.discounted + so_far.tail * reward,
            tail=so_far.tail * xp.where(running, xp.where(terminated, 0, gamma), 1),
            last_obs=xp.where(running[:, None], obs, so_far.last_obs),
            length=xp.where(running, so_far.length + 1, so_far.length),
            info=so_far.info | totals,
        )
        return Tally(running & ~ended & ~breaks, bad_obs, scores)


def unused_name(name: str, taken: Container[str]) -> str:
    """Returns the name for a curve of the info, which begins "info/" if the plain one is taken."""
    while name in taken:
        name = f"info/{name}"
    return name


def _unreported(like: Numbers) -> InfoTotals:
    xp = like.__array_namespace__()
    return InfoTotals(*[xp.full_like(like, xp.nan)] * 3)
