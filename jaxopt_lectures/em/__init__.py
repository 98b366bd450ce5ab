"""Models with hidden variables, for the solver `EM`."""

from jaxopt_lectures.em.emissions import GaussianParams
from jaxopt_lectures.em.fusion import FusionParams, SourceFusion
from jaxopt_lectures.em.hidden_markov import HiddenMarkov, MarkovParams
from jaxopt_lectures.em.kalman import StateSpaceParams
from jaxopt_lectures.em.kmeans import KMeans
from jaxopt_lectures.em.latent import LatentModel
from jaxopt_lectures.em.mixture import GaussianMixture, MixtureParams
from jaxopt_lectures.em.spectrum import Spectrum, SpectrumParams
from jaxopt_lectures.em.state_space import StateSpace

__all__ = [
    "FusionParams",
    "GaussianMixture",
    "GaussianParams",
    "HiddenMarkov",
    "KMeans",
    "LatentModel",
    "MarkovParams",
    "MixtureParams",
    "SourceFusion",
    "Spectrum",
    "SpectrumParams",
    "StateSpace",
    "StateSpaceParams",
]
