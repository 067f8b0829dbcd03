"""Randomized smoothing in JAX: certified radii under `jit`, and training to enlarge them."""

from smoothjax import datasets, models, plot
from smoothjax._auditor.page import auditor_page
from smoothjax._autotrain.train import train
from smoothjax._bounds.shift import (
    Interval,
    certified_radius,
    gaussian_shift_bound,
    shift_log_likelihood_ratio,
    worst_case_classifier,
)
from smoothjax._cascades.cascade import Cascade
from smoothjax._certification.certificate import ABSTAIN, Certificate, certified_accuracy
from smoothjax._certification.certify import certify
from smoothjax._certification.mean import certify_mean
from smoothjax._certification.mean_bound import MeanBound
from smoothjax._certification.patch import PatchCertificate, certify_patch
from smoothjax._certification.predict import predict, sample_counts
from smoothjax._certification.quantile import certify_quantile
from smoothjax._certification.segmentation import Segmentation, certify_segmentation
from smoothjax._certification.sets import Calibration, calibrate_sets, predict_sets
from smoothjax._certification.shares import vote_shares
from smoothjax._certification.statistics import radius_from_counts, samples_needed
from smoothjax._certification.stopping import Stop, StopAtRadii, StopWithin
from smoothjax._certification.top_k import certify_top_k, top_k_radius
from smoothjax._estimates.estimating import estimate
from smoothjax._estimates.result import Estimate
from smoothjax._explore.exploration import Exploration
from smoothjax._explore.explore import explore
from smoothjax._functions.wrapping import from_function
from smoothjax._hub.classifier import from_transformers
from smoothjax._logs import merge_runs, read_run
from smoothjax._noise.ablation import Ablation
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise
from smoothjax._noise.correlated import CorrelatedGaussian
from smoothjax._noise.gaussian import Gaussian
from smoothjax._noise.laplace import Laplace
from smoothjax._noise.quantized import QuantizedGaussian
from smoothjax._noise.uniform import Uniform
from smoothjax._quantization.comparison import QuantizationReport
from smoothjax._quantization.quantize import quantize
from smoothjax._quantization.quantized_model import Quantized
from smoothjax._reports.report import report, upper_envelope
from smoothjax._runs.dataset import certify_dataset
from smoothjax._runs.run import Run
from smoothjax._runs.units import Allowance
from smoothjax._sampling.question import Reason
from smoothjax._torch.model import from_torch
from smoothjax._training.adversarial import catrs_loss, smoothmix_loss
from smoothjax._training.attack import attack, boundary_shift
from smoothjax._training.augment import crop_and_flip
from smoothjax._training.fit import fit
from smoothjax._training.losses import (
    consistency_loss,
    gaussian_loss,
    macer_loss,
    soft_radius,
    soft_radius_loss,
)
from smoothjax._training.noisy import noisy_logits
from smoothjax._training.parts import TrainState
from smoothjax._training.protocols import TrainStep
from smoothjax._training.recipe import Recipe
from smoothjax._training.target import Target
from smoothjax._version import __version__

__all__ = [
    "ABSTAIN",
    "Ablation",
    "Allowance",
    "Bands",
    "Calibration",
    "Cascade",
    "Certificate",
    "CorrelatedGaussian",
    "Estimate",
    "Exploration",
    "Gaussian",
    "Interval",
    "Laplace",
    "MeanBound",
    "Noise",
    "PatchCertificate",
    "QuantizationReport",
    "Quantized",
    "QuantizedGaussian",
    "Reason",
    "Recipe",
    "Run",
    "Segmentation",
    "Stop",
    "StopAtRadii",
    "StopWithin",
    "Target",
    "TrainState",
    "TrainStep",
    "Uniform",
    "__version__",
    "attack",
    "auditor_page",
    "boundary_shift",
    "calibrate_sets",
    "catrs_loss",
    "certified_accuracy",
    "certified_radius",
    "certify",
    "certify_dataset",
    "certify_mean",
    "certify_patch",
    "certify_quantile",
    "certify_segmentation",
    "certify_top_k",
    "consistency_loss",
    "crop_and_flip",
    "datasets",
    "estimate",
    "explore",
    "fit",
    "from_function",
    "from_torch",
    "from_transformers",
    "gaussian_loss",
    "gaussian_shift_bound",
    "macer_loss",
    "merge_runs",
    "models",
    "noisy_logits",
    "plot",
    "predict",
    "predict_sets",
    "quantize",
    "radius_from_counts",
    "read_run",
    "report",
    "sample_counts",
    "samples_needed",
    "shift_log_likelihood_ratio",
    "smoothmix_loss",
    "soft_radius",
    "soft_radius_loss",
    "top_k_radius",
    "train",
    "upper_envelope",
    "vote_shares",
    "worst_case_classifier",
]
