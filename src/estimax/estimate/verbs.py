"""Maximum likelihood and maximum a posteriori estimates."""

from collections.abc import Sequence

from jax.typing import DTypeLike

from estimax.environment import lenient
from estimax.estimate.engine import Executor, Method, Settings, estimate
from estimax.latent.marginal import Reml, for_likelihood
from estimax.model.batches import make_task
from estimax.model.model import Model
from estimax.model.namespace import Values
from estimax.model.task import Request, Weights
from estimax.results.fit import Fit
from estimax.simulate.seeds import Seed
from estimax.types import Data


@lenient
def mle(
    model: Model,
    data: Data,
    *,
    init: Values | None = None,
    fixed: Values | None = None,
    starts: int | Sequence[Values] = 1,
    seed: Seed = 0,
    method: Method = None,
    steps: int | None = None,
    batch_size: int | None = None,
    dtype: DTypeLike | None = None,
    missing: str = "raise",
    frequency_weights: Weights = None,
    sampling_weights: Weights = None,
    batch: bool | str | Sequence[str] = False,
    by: str | Sequence[str] | None = None,
    executor: Executor = None,
    reml: Reml = False,
    reduce_bias: bool = False,
) -> Fit:
    """The maximum likelihood estimate, its covariance and a verdict.

    Priors are ignored, except that a regression's random effects are integrated out.

    The covariance is the inverse of the observed information, minus the Hessian of the
    log-likelihood on the declared scale. `jax.jit`, `jax.vmap` and `jax.grad` accept this call.

    Args:
        model: What to fit.
        data: An array, a list, a mapping of arrays, or a pandas, Polars or Arrow table.
        init: Starting values by name or label (`"beta[0]"`). They may carry a batch axis.
        fixed: Values to hold, given in the same way.
        starts: How many starts to try, or a list of them. The best valid estimate wins.
        seed: For further starts, minibatches, and a bias that has to be simulated.
        method: `"newton"` (the default up to 200 parameters), `"lbfgs"`, or an optax optimiser.
            After an optimiser's `steps`, the default method finishes and gives the verdict.
        steps: For an optax optimiser; 1,000 by default.
        batch_size: Rows in each minibatch of an optax optimiser.
        dtype: `"float32"` tries single precision first, and says where it was not enough.
        missing: `"drop"` omits rows with missing values instead of raising.
        frequency_weights: How often each row occurred: an array, or a column's name.
        sampling_weights: Survey weights. The errors are then sandwich errors.
        batch: `True` if every array has a leading batch axis, or `data` is a list of data
            sets; or the names of the batched columns, the others being shared.
        by: The column or columns of a long table whose groups are fitted separately.
        executor: To spread a batch over: one from `concurrent.futures`, or a Dask `Client`.
        reml: Maximise the restricted likelihood, which integrates out a regression's coefficients
            too. For a model of your own, name them, as in `reml=["a", "b"]`.
        reduce_bias: Remove the bias of order 1/n on the declared scale, by solving Firth's
            `U + E[U tr(inv(I) (U U' + H))] / 2 = 0` for the score `U`, its derivative `H` and the
            expected information `I`. This gives finite estimates under separation. A bare
            log-density takes one step by the empirical form. Not inside `jit`, `vmap` or `grad`.

    Raises:
        DataError: If one data set cannot be used. In a batch that member gets `BAD_DATA`.
        ModelError: If the model or an option is at fault.

    Example:
        >>> coin = ex.Model(lambda p, y: dist.Bernoulli(p.theta), {"theta": ex.Interval(0, 1)},
        ...                 observed=True)
        >>> fit = ex.mle(coin, [1, 1, 0, 1, 1, 1, 0, 1, 1, 0])
        >>> print(f"{fit.params.theta:.3f} +- {fit.stderr.theta:.3f}", fit.ok)
        0.700 +- 0.145 True
        >>> odds = ex.Model(lambda p, y: dist.Bernoulli(logits=p.b), {"b": ex.Real()},
        ...                 observed=True)
        >>> print(f"{np.exp(ex.mle(odds, [1, 1, 1], reduce_bias=True).params.b):.3f}")  # 3.5 / 0.5
        7.000

    References:
        Firth (1993), Bias reduction of maximum likelihood estimates, Biometrika 80, 27-38.
        Kosmidis and Lunardon (2024), Empirical bias-reducing adjustments to estimating functions,
        Journal of the Royal Statistical Society B 86, 62-89.
    """
    request = Request(
        "likelihood", init, fixed, missing, frequency_weights, sampling_weights, batch, by
    )._replace(reduce_bias=reduce_bias)
    settings = Settings(starts, seed, method, steps, batch_size, dtype, executor)
    return estimate(make_task(for_likelihood(model, reml), data, request), settings)


@lenient
def map_estimate(
    model: Model,
    data: Data,
    *,
    init: Values | None = None,
    fixed: Values | None = None,
    starts: int | Sequence[Values] = 1,
    seed: Seed = 0,
    method: Method = None,
    steps: int | None = None,
    batch_size: int | None = None,
    dtype: DTypeLike | None = None,
    missing: str = "raise",
    frequency_weights: Weights = None,
    sampling_weights: Weights = None,
    batch: bool | str | Sequence[str] = False,
    by: str | Sequence[str] | None = None,
    executor: Executor = None,
) -> Fit:
    """The maximum of likelihood times prior on the declared scale, with no Jacobian.

    The covariance is the inverse of minus the Hessian of the log-posterior. The options are
    those of `mle`.
    """
    request = Request("joint", init, fixed, missing, frequency_weights, sampling_weights, batch, by)
    settings = Settings(starts, seed, method, steps, batch_size, dtype, executor)
    return estimate(make_task(model, data, request), settings)
