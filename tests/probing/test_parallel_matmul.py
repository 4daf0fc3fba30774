import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from hedgelens import OffsetProbes
from hedgelens.probing.parallel_matmul import multiply_in_blocks, replace_blas_threads


@pytest.mark.parametrize("lengths", [(3100, 5, 4), (5, 3100, 4), (5, 4, 3100), (3, 0, 2)])
def test_blocked_product_matches_numpy(lengths):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=lengths[:2]), rng.normal(size=lengths[1:])
    with threadpool_limits(2, "blas"), replace_blas_threads():
        np.testing.assert_allclose(multiply_in_blocks(left, right), left @ right, atol=1e-10)


def test_fit_is_bit_identical_for_any_thread_count_and_restores_blas():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3100, 96), np.float32)
    Y = X[:, :6] + rng.normal(size=(3100, 6)) > 1

    def fit_weights():
        return OffsetProbes().fit(X, Y).coef_.tobytes()

    with threadpool_limits(1, "blas"):
        expected = fit_weights()
    with threadpool_limits(3, "blas"):
        assert fit_weights() == expected
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        assert {pool["num_threads"] for pool in pools} == {3}
