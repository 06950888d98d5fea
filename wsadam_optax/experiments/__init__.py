"""Problems with certified optima, and fast sweeps over them. Needs the `experiments` extra."""

from wsadam_optax.experiments.data.libsvm import Dataset, load_libsvm
from wsadam_optax.experiments.problems.counterexamples import kink, reddi
from wsadam_optax.experiments.problems.custom import custom
from wsadam_optax.experiments.problems.linear.models import (
    least_squares,
    logistic,
    quantile,
    softmax,
    svm,
)
from wsadam_optax.experiments.problems.problem import Optimum, Problem
from wsadam_optax.experiments.problems.synthetic import (
    alternating,
    graded_data,
    holder,
    largest_coordinate,
    rotated_quadratic,
    shifted_l1,
)
from wsadam_optax.experiments.results.comparison import Comparison
from wsadam_optax.experiments.results.figures import plot
from wsadam_optax.experiments.results.loading import load_result
from wsadam_optax.experiments.results.result import Result
from wsadam_optax.experiments.sweeps.compare import compare
from wsadam_optax.experiments.sweeps.sweep import Interrupted, sweep

__all__ = [
    "Comparison",
    "Dataset",
    "Interrupted",
    "Optimum",
    "Problem",
    "Result",
    "alternating",
    "compare",
    "custom",
    "graded_data",
    "holder",
    "kink",
    "largest_coordinate",
    "least_squares",
    "load_libsvm",
    "load_result",
    "logistic",
    "plot",
    "quantile",
    "reddi",
    "rotated_quadratic",
    "shifted_l1",
    "softmax",
    "svm",
    "sweep",
]
