"""Randomized smoothing in JAX: certified radii under `jit`, and training to enlarge them."""

from smoothjax._bounds.shift import (
    Interval,
    certified_radius,
    gaussian_shift_bound,
    shift_log_likelihood_ratio,
    worst_case_classifier,
)
from smoothjax._certification.certificate import ABSTAIN, Certificate, certified_accuracy
from smoothjax._certification.certify import certify
from smoothjax._certification.predict import predict, sample_counts
from smoothjax._certification.quantile import certify_quantile
from smoothjax._certification.statistics import radius_from_counts, samples_needed
from smoothjax._certification.stopping import StopAtRadii, StopWithin
from smoothjax._noise.base import Noise
from smoothjax._noise.gaussian import Gaussian
from smoothjax._noise.laplace import Laplace
from smoothjax._noise.quantized import QuantizedGaussian
from smoothjax._noise.uniform import Uniform
from smoothjax._version import __version__ as __version__
