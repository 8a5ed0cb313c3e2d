import numpy as np

from ddpg_jax.runs.objective import Objective
from ddpg_jax.runs.storage.results import Results


def test_an_evaluation_that_reports_no_success_counts_as_none():
    success = np.float32([np.nan, np.nan, np.nan, 1, np.nan, 0.9, 1, 1])
    table = {"member": np.arange(8) // 4, "step": np.tile([1, 2, 3, 4], 2), "success": success}
    table |= {"return": np.zeros(8), "diverged": np.zeros(8, bool), "episode_length": np.ones(8)}
    objective = Objective.of({"curve": "success", "area": True})
    np.testing.assert_allclose(Results(table).scores_at(np.array([3, 7]), objective), [0.25, 0.725])
